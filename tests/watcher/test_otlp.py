"""Pushing over OTLP, and through the job's own providers."""

import json
import os
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.job import BLOCKED_RANK, PATIENT, QUICK, SCENARIOS, Job
from tests.support.otlp_receiver import Receiver, attributes
from tests.support.waiting import wait_for


def hang_span(receiver):
    return next((span for span in receiver.spans if span.name == "hang"), None)


@pytest.mark.parametrize(
    ("protocol", "in_process", "script", "ranks"),
    [
        ("grpc", "0", SCENARIOS / "hangs" / "lost_lock.py", 2),
        ("http/protobuf", "0", BLOCKED_RANK, 2),
        ("grpc", "1", BLOCKED_RANK, 2),
        ("http/protobuf", "1", SCENARIOS / "hangs" / "lost_lock.py", 2),
    ],
)
def test_a_receiver_gets_the_scraped_metrics_and_the_stack(
    tmp_path, protocol, in_process, script, ranks
):
    with Receiver(protocol) as receiver:
        env = receiver.env | QUICK | {"HANG_EXPORTER_IN_PROCESS": in_process}
        env["OTEL_RESOURCE_ATTRIBUTES"] = "team=vision"
        with Job(tmp_path, script, ranks, "plain", env) as job:
            span, incident = job.until(lambda: hang_span(receiver), "the span"), job.incident()
            assert len(job.watchers()) == (in_process == "0")
            assert span.trace_id.hex() == incident["trace_id"]
            events = [(event.name, attributes(event)) for event in span.events]
            stack = next(a for name, a in events if name == "stack_dump" and a["rank"] == 1)
            site = job.line_of("gate" if script == BLOCKED_RANK else "culprit")
            assert site in stack["code.stacktrace"]
            assert stack["thread.name"] == "MainThread"
            assert [a["rank"] for name, a in events if name == "pending_collective"] == [0]

            def differences():
                families = text_string_to_metric_families(job.scrape())
                scraped = {f.name + "_total" * (f.type == "counter"): f for f in families}
                pushed = receiver.pushes[-1].scope_metrics[0].metrics
                return scraped.keys() ^ {metric.name for metric in pushed}

            wait_for(lambda: not differences(), differences)
            for name in ("pytorch_steps_total", "pytorch_collectives_completed_total"):
                pushed = {int(a["rank"]): point.as_int for a, point in receiver.points(name)}
                assert pushed == job.by_rank(name)
            for labels, point in receiver.points("pytorch_collective_duration_seconds"):
                buckets = job.samples("pytorch_collective_duration_seconds_bucket", **labels)
                cumulative = [sum(point.bucket_counts[: i + 1]) for i in range(len(buckets))]
                assert cumulative == [sample.value for sample in buckets]
            assert attributes(receiver.pushes[-1].resource)["team"] == "vision"
            check = subprocess.run(
                ["promtool", "check", "metrics"], input=job.scrape(), text=True, capture_output=True
            )
            assert (check.returncode, check.stdout, check.stderr) == (0, "", "")


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_span_is_delivered_when_the_collector_comes_back(tmp_path, protocol):
    receiver = Receiver(protocol)
    env = receiver.env | QUICK | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
    with Job(tmp_path, BLOCKED_RANK, 1, "plain", env) as job:
        incident = job.incident()
        job.printed("cannot send spans")
        job.sees({0: 1}, "hang_exporter_failing", component="export")
        with receiver:
            span = job.until(lambda: hang_span(receiver), "the span")
            assert span.trace_id.hex() == incident["trace_id"]
            job.sees({0: 0}, "hang_exporter_failing", component="export")


def test_a_job_shorter_than_the_interval_still_exports_its_counts(tmp_path):
    with Receiver("http/protobuf") as receiver:
        env = receiver.env | PATIENT | {"OTEL_METRIC_EXPORT_INTERVAL": "600000"}
        with Job(tmp_path, BLOCKED_RANK, 2, "plain", env) as job:
            job.ends_silently()
            wait_for(lambda: not job.processes(), "the watcher to end")
            assert [p.as_int for _, p in receiver.points("pytorch_steps_total")] == [40, 40]


@pytest.mark.parametrize("in_process", ["0", "1"])
def test_an_endpoint_that_never_answers_holds_up_neither_job_nor_watcher(tmp_path, in_process):
    with socket.create_server(("127.0.0.1", 0)) as black_hole:
        env = PATIENT | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{black_hole.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "HANG_EXPORTER_IN_PROCESS": in_process,
        }
        with Job(tmp_path, BLOCKED_RANK, 1, "plain", env) as job:
            job.at_gate()
            job.sees({0: 20}, "pytorch_steps_total")
            job.ends_silently()
            wait_for(lambda: not job.processes(), "the watcher to end")


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_watcher_on_a_thread_sends_its_first_span_while_python_exits(tmp_path, protocol):
    script = """
        import atexit, os, sys, exporter, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        loaded, transport = torch.zeros(1), os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"][:4]
        while not loaded:  # in whichever rank has the watcher
            name = f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter"
            loaded += hasattr(sys.modules.get(name), "OTLPSpanExporter")
            dist.all_reduce(loaded)
        exporter.step(1)
        atexit.register(gate.wait if dist.get_rank() else dist.barrier)
    """
    with Receiver(protocol) as receiver:
        env = receiver.env | {"HANG_EXPORTER_IN_PROCESS": "1", "HANG_EXPORTER_IDLE_LIMIT": "5"}
        env |= {"OTEL_METRICS_EXPORTER": "none"}
        with Job(tmp_path, script, 2, "plain", env) as job:
            span = job.until(lambda: hang_span(receiver), "the span")
            assert attributes(span)["culprits"] == "1"


def test_the_resource_can_be_made_while_python_exits():
    script = """if True:
        import atexit, json, threading
        @atexit.register
        def show():
            from exporter.outputs import otlp
            print(json.dumps(dict(otlp.resource("key").attributes)))
    """
    env = os.environ | {"OTEL_RESOURCE_ATTRIBUTES": "team=vision,host.name=mine"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    wanted = {"service.name": "hang-exporter", "team": "vision", "host.name": "mine"}
    assert wanted.items() <= found.items()


def test_each_rank_exports_through_its_own_providers(tmp_path):
    script = """
        import os, exporter, gate, torch, torch.distributed as dist
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        reader, spans, tracers = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
        tracers.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(the_jobs_own := TracerProvider())
        global_meters = metrics.get_meter_provider()
        exporter.install(meter_provider=MeterProvider([reader]), tracer_provider=tracers)
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        for step in range(1, 26):
            dist.all_reduce(torch.ones(4))
            exporter.step(step)
        data = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        points = {metric.name: metric.data.data_points for metric in data}
        (steps,) = points["pytorch_steps_total"]
        (latency,) = points["pytorch_collective_duration_seconds"]
        assert (steps.value, steps.attributes["rank"]) == (25, str(rank))
        assert (latency.count, latency.attributes["op"]) == (25, "all_reduce")
        assert abs(latency.sum - points["pytorch_collectives_seconds_total"][0].value) < 1e-6
        assert 0.0025 in latency.explicit_bounds
        if rank == 1:
            gate.wait()
        dist.barrier()
        from tests.support.waiting import wait_for
        hangs = lambda: [span for span in spans.get_finished_spans() if span.name == "hang"]
        span = wait_for(hangs, "the span")[0]
        assert {event.attributes["rank"] for event in span.events} == {rank}
        text = span.events[0].attributes["code.stacktrace"]
        os.write(1, f"rank {rank} has {span.context.trace_id:032x} {'gate.py' in text}\\n".encode())
        assert trace.get_tracer_provider() is the_jobs_own
        assert metrics.get_meter_provider() is global_meters
        gate.wait("end")
    """
    with Job(tmp_path, script, 2, "plain", QUICK, wrapped=False) as job:
        incident = job.incident()
        assert incident["culprits"] == [1]
        assert not job.watchers()
        job.release()
        job.printed(f"rank 1 has {incident['trace_id']} True")
        job.printed(f"rank 0 has {incident['trace_id']} False")
        job.release("end")
        assert job.wait() == 0

"""The same rule files give the same page whichever way the metrics travel."""

import re
import socket

from tests.support.job import SCENARIOS, Job
from tests.support.monitoring import Monitoring
from tests.support.servers import Collector, Jaeger
from tests.support.waiting import wait_for

LOST_LOCK = SCENARIOS / "hangs" / "lost_lock.py"
RUN = 'team "a" \\ {{ run }} é'  # it passes through the queries inside the annotations
ENV = {"HANG_EXPORTER_RUN": RUN, "OTEL_METRIC_EXPORT_INTERVAL": "2000"}


def the_page(job, monitoring):
    page = monitoring.page(job)
    said, line, host = dict(page["annotations"]), job.line_of("culprit"), socket.gethostname()
    trace_id = said.pop("trace_id")
    said["summary"] = re.sub(r"(#|for )\d+", r"\1N", said["summary"])
    assert said == {
        "summary": f"Rank 1 on {host} is idle at {line.rpartition('/')[2]} in <module>();"
        " 2 ranks wait in all_reduce #N of default_pg. No progress for Ns.",
        "cause": "absent",
        "blame": "unknown",
        "evidence": "Nothing points to the code or to the machine.",
        "culprits": "1",
        "hosts": host,
        "site": line,
        "runbook_url": "rules/runbooks/TrainingHung.md",
    }
    assert set(page["labels"]) == {"alertname", "severity", "run", "world"}
    assert page["labels"]["run"] == RUN
    scraped = {line.partition("{")[0] for line in job.scrape().splitlines() if line[0] != "#"}
    stored = monitoring.prometheus.query(
        'group by (__name__) ({run!="", __name__!~"hang:.*|ALERTS.*"})'
    )
    assert scraped <= {labels["__name__"] for labels, _ in stored}
    return trace_id


def resolves_when_the_job_vanishes(job, monitoring):
    job.__exit__(None)
    monitoring.resolution()
    assert len(monitoring.pager.pages()) == 1


def test_direct_scrape(tmp_path):
    job = Job(tmp_path, LOST_LOCK, env=ENV)
    with Monitoring(tmp_path, job.port) as monitoring, job:
        the_page(job, monitoring)
        resolves_when_the_job_vanishes(job, monitoring)


def test_otlp_through_the_collector_with_the_stack_dump_in_jaeger(tmp_path):
    with (
        Jaeger(tmp_path) as jaeger,
        Collector(tmp_path, jaeger) as collector,
        Monitoring(tmp_path, collector.port) as monitoring,
        Job(tmp_path, LOST_LOCK, env=ENV | collector.otlp_env) as job,
    ):
        trace_id = the_page(job, monitoring)
        file, _, line = job.line_of("culprit").rpartition(":")

        def stacks_of_the_culprit():
            logs = [log for span in jaeger.spans(trace_id) for log in span["logs"]]
            events = [{field["key"]: field["value"] for field in log["fields"]} for log in logs]
            dumps = [each for each in events if each["event"] == "stack_dump"]
            return [each["code.stacktrace"] for each in dumps if str(each["rank"]) == "1"]

        stacks = wait_for(stacks_of_the_culprit, "the stack dump in Jaeger")
        assert any(re.search(rf"{re.escape(file)}\D+{line}\b", stack) for stack in stacks), stacks
        resolves_when_the_job_vanishes(job, monitoring)
        assert monitoring.prometheus.query("pytorch_rank_state"), "it should still serve old values"


def test_otlp_straight_into_prometheus_3(tmp_path):
    with (
        Monitoring(tmp_path, version=3) as monitoring,
        Job(tmp_path, LOST_LOCK, env=ENV | monitoring.prometheus.otlp_env) as job,
    ):
        the_page(job, monitoring)
        resolves_when_the_job_vanishes(job, monitoring)

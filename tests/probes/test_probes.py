"""What the probes record in real jobs. These also run on the older versions of torch."""

import re

import pytest

from exporter.board import BUCKETS
from tests.support.job import PATIENT, Job
from tests.support.waiting import wait_for

ISSUED, COMPLETED = "pytorch_collectives_issued_total", "pytorch_collectives_completed_total"
CALLS = "pytorch_collective_duration_seconds_count"
BUCKET = "pytorch_collective_duration_seconds_bucket"


def test_counts_are_exact_and_a_held_collective_lands_in_its_bucket(tmp_path):
    script = """
        import time, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, ones = dist.get_rank(), torch.ones
        held, held_async = dist.new_group(), dist.new_group()
        for _ in range(500):
            dist.all_reduce(ones(4))
        for work in [dist.all_reduce(ones(4), async_op=True) for _ in range(7)]:
            work.wait()
        dist.broadcast(ones(2), src=1)
        dist.all_gather([ones(2), ones(2)], ones(2))
        dist.reduce_scatter_tensor(ones(2), ones(4))
        dist.gather(ones(2), [ones(2), ones(2)] if rank == 0 else None)
        dist.scatter(ones(2), [ones(2), ones(2)] if rank == 0 else None)
        dist.all_to_all_single(ones(2), ones(2))
        dist.monitored_barrier()
        (dist.recv if rank else dist.send)(ones(1), 1 - rank)
        (dist.isend if rank else dist.irecv)(ones(1), 1 - rank).wait()
        for group in (held, held_async):
            dist.barrier()
            time.sleep(0.2 * rank)
            start = time.monotonic()
            work = dist.all_reduce(ones(1), group=group, async_op=group is held_async)
            while work and not work.is_completed():  # it is never waited for
                time.sleep(0.001)
            print(f"rank {rank} waited {time.monotonic() - start} s")
            time.sleep(0.5)
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT) as job:
        job.at_gate(2)
        expected = {"all_reduce": 507, "barrier": 2, "send": 1, "recv": 1}
        once = ("broadcast", "all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")
        expected |= dict.fromkeys((*once, "monitored_barrier"), 1)
        for name in (ISSUED, COMPLETED):
            job.sees(dict.fromkeys((0, 1), sum(expected.values())), name, group="default_pg")
        for rank in (0, 1):
            calls = job.samples(CALLS, group="default_pg", rank=rank)
            assert {sample.labels["op"]: sample.value for sample in calls} == expected
        waited = map(float, re.findall(r"rank 0 waited (\S+) s", job.output()))
        for group, seconds in zip(("group[0-1]", "group[0-1]#2"), waited, strict=True):
            buckets = job.samples(BUCKET, group=group, rank=0)
            bound = min(float(sample.labels["le"]) for sample in buckets if sample.value)
            # A loaded machine stretches the 200 ms, so the job's own clock says what is right.
            assert bound in {min(b for b in BUCKETS if b >= seconds * k) for k in (0.9, 1.2)}
        job.ends_silently()
        wait_for(lambda: not job.processes(), "the watcher to end")


def test_ddp_fsdp2_functional_and_compiled_collectives_are_seen(tmp_path):
    script = """
        import gate, torch, torch.distributed as dist
        import torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        ddp, sharded, compiled, scattered = (dist.new_group() for _ in range(4))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=ddp)
        for _ in range(10):
            model(torch.ones(2, 4)).sum().backward()
        model = torch.nn.Linear(4, 4)
        try:
            fully_shard(model, mesh=DeviceMesh.from_group(sharded, "cpu"))
            for _ in range(3):
                model(torch.ones(2, 4)).sum().backward()
        except (AttributeError, RuntimeError):
            assert torch.__version__ < "2.7"
            print("this torch has no FSDP2 on a CPU")

        @torch.compile(backend="aot_eager", fullgraph=True)
        def total(x):
            return functional.all_reduce(x * 2, "sum", compiled) + 1
        for _ in range(5):
            assert total(torch.ones(2)).tolist() == [5, 5]
        for _ in range(2):
            functional.reduce_scatter_tensor(torch.ones(4), "sum", 0, scattered).wait()
        dist.barrier(scattered)
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT) as job:
        job.at_gate(2)
        job.sees({0: 10, 1: 10}, CALLS, group="group[0-1]", op="all_reduce")
        if "no FSDP2" not in job.output():
            job.sees({0: 3, 1: 3}, CALLS, group="group[0-1]#2", op="reduce_scatter")
            assert job.by_rank(CALLS, group="group[0-1]#2", op="all_gather")[0] >= 3
        job.sees({0: 5, 1: 5}, COMPLETED, group="group[0-1]#3")
        job.sees({0: 3, 1: 3}, COMPLETED, group="group[0-1]#4")
        job.ends_silently()


def test_steps_with_several_wrapped_compiled_and_replaced_optimizers(tmp_path):
    script = """
        import exporter, gate, torch
        exporter.install()
        exporter.install()
        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad = torch.ones(2)
        new = lambda: torch.optim.SGD([weight], lr=0.1)

        class Subclass(torch.optim.SGD):
            def step(self):
                super().step()

        class Wrapper(torch.optim.Optimizer):
            def __init__(self):
                super().__init__([weight], {})
                self.inner = [new(), new()]
            def step(self):
                for each in self.inner:
                    each.step()

        def train(name, *optimizers, through=lambda step: step):
            steps = [through(optimizer.step) for optimizer in optimizers]
            for _ in range(10):
                for step in steps:
                    step()
            gate.wait(name)

        train("two", new(), new())
        train("subclass", Subclass([weight], lr=0.1))
        train("wrapper", Wrapper())
        train("compiled", new(), through=lambda step: torch.compile(step, backend="eager"))
        optimizer = new()
        for number in (500, 501, 501, 502, 490):
            exporter.step(number)
            optimizer.step()
        gate.wait()
    """
    with Job(tmp_path, script, 1, "python", PATIENT, wrapped=False) as job:
        for count, name in enumerate(("two", "subclass", "wrapper", "compiled"), 1):
            job.at_gate(name=name)
            job.sees({0: 10 * count}, "pytorch_steps_total")
            assert job.by_rank("pytorch_step") == {0: 10 * count}
            job.release(name)
        job.at_gate()
        job.sees({0: 490}, "pytorch_step")
        assert job.by_rank("pytorch_steps_total") == {0: 43}  # 500 only renames step 40
        assert job.by_rank("pytorch_step_backs_total") == {0: 1}
        assert job.by_rank("pytorch_step_duration_seconds_count") == {0: 42}
        job.ends_silently()


def test_steps_that_a_scaler_skips_are_no_stall(tmp_path):
    script = """
        import time, gate, torch
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu")
        for step in range(45):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (1 if step < 3 else float("nan"))).backward()
            scaler.step(optimizer)
            scaler.update()
            time.sleep(0.15)
    """
    with Job(tmp_path, script, 1, "python", {"HANG_EXPORTER_IDLE_LIMIT": "3"}) as job:
        job.until(lambda: job.by_rank("pytorch_steps_total") == {0: 3}, "three steps")
        job.ends_silently()


def test_install_after_init_then_uninstall_then_install_again(tmp_path):
    script = """
        import exporter, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        early, wait = dist.new_group(), dist.Work.wait

        def reduce(times, name):
            for _ in range(times):
                dist.all_reduce(torch.ones(1), group=early)
            gate.wait(name)

        exporter.install()
        reduce(3, "installed")
        exporter.uninstall()
        assert dist.Work.wait is wait
        reduce(4, "uninstalled")
        exporter.install()
        reduce(5, "go")
    """
    with Job(tmp_path, script, 2, "plain", PATIENT, wrapped=False) as job:
        job.at_gate(2, "installed")
        job.sees({0: 3, 1: 3}, COMPLETED, group="group[0-1]")
        job.release("installed")
        job.at_gate(2, "uninstalled")
        job.until(lambda: not job.watchers(), "the watcher to end")
        job.release("uninstalled")
        job.at_gate(2)
        job.sees({0: 5, 1: 5}, COMPLETED, group="group[0-1]")
        job.ends_silently()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_rank_of_mp_spawn_that_never_joins_is_named(tmp_path, method):
    script = f"""
        import threading, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank):
            if rank == 1:
                threading.Event().wait()  # culprit
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)

        if __name__ == "__main__":
            mp.start_processes(work, nprocs=2, start_method="{method}")
    """
    with Job(tmp_path, script, 1, "python", {"HANG_EXPORTER_STARTUP_LIMIT": "4"}) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert [rank["rank"] for rank in incident["ranks"]] == [0, 1]
        assert incident["ranks"][1]["site"] == job.line_of("culprit")


def test_busy_time_grows_while_a_call_is_stuck(tmp_path):
    script = """
        import exporter, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        c10d = torch._C._distributed_c10d
        print("has counters:", "wait_counter_values" in c10d._get_handler_names())
        if hasattr(c10d, "_dump_fr_trace"):
            c10d._dump_fr_trace()
        with exporter.wait_counter("check\\npoint"), torch.monitor._WaitCounter("native").guard():
            gate.wait("stuck")
        gate.wait()
    """
    with Job(tmp_path, script, 1, "plain", PATIENT) as job:
        job.at_gate(name="stuck")
        counters = ["check\npoint"]
        if "has counters: True" in job.output():
            counters.append("native")
            dump = "pytorch.wait_counter.FlightRecorder__dump"
            job.sees({0: 1}, "pytorch_wait_calls_total", counter=dump)
        for name in counters:
            job.sees({0: 1}, "pytorch_wait_active", counter=name)

            def busy(name=name):
                return job.by_rank("pytorch_wait_busy_seconds_total", counter=name)[0]

            before = busy()
            job.until(lambda before=before: busy() > before + 1, "the busy time to grow", 30)
        job.release("stuck")
        for name in counters:
            job.sees({0: 0}, "pytorch_wait_active", counter=name)
            assert job.by_rank("pytorch_wait_calls_total", counter=name) == {0: 1}
        job.ends_silently()


def test_a_refused_call_takes_no_position_and_rapid_calls_keep_their_line(tmp_path):
    script = """
        import time, exporter, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        exporter.step(1)
        if dist.get_rank() == 0:
            try:
                dist.all_gather([torch.ones(3)] * 5, torch.ones(3))
            except (RuntimeError, ValueError):
                pass
        for _ in range(50 - dist.get_rank()):
            dist.all_reduce(torch.ones(1))  # waits
        time.sleep(600)  # culprit
    """
    with Job(tmp_path, script, 2, "plain", {"HANG_EXPORTER_IDLE_LIMIT": "3"}) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        sites = [rank["site"] for rank in incident["ranks"]]
        assert sites == [job.line_of("waits"), job.line_of("culprit")]
        assert incident["ranks"][0]["waits"][0]["seq"] == 50


def test_tight_loops_are_counted_exactly_and_a_mismatch_after_them_is_found(tmp_path):
    script = """
        import exporter, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        exporter.step(1)
        alone, _ = dist.new_subgroups(1)
        small, large = torch.ones(4), torch.ones(1 << 20)
        for tensor in [small] * 3000 + [large] * 2 + [small] * 3000:
            dist.all_reduce(tensor, group=alone)
        for _ in range(200):
            dist.all_reduce(small)
        dist.broadcast(small, 1) if dist.get_rank() == 2 else dist.all_reduce(small)
    """
    with Job(tmp_path, script, 3, "plain", {"HANG_EXPORTER_IDLE_LIMIT": "30"}) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("mismatch", [2])
        assert [rank["waits"][0]["seq"] for rank in incident["ranks"]] == [201] * 3
        job.sees({1: 6002}, COMPLETED, group="group[1]")


def test_we_change_no_result_keep_no_tensor_and_add_no_graph_break(tmp_path):
    script = """
        import copy, pickle, random, weakref, torch, torch.distributed as dist
        import torch.distributed._functional_collectives as functional
        from torch._dynamo.utils import counters, guard_failures
        from tests.support.waiting import wait_for
        random.seed(0)
        torch.manual_seed(0)
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @torch.compile(backend="aot_eager")
        def step(batch):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            dist.barrier()
            optimizer.step()
            return functional.all_reduce(loss.detach(), "sum", dist.group.WORLD) * 1

        losses = [step(torch.randn(4, 8) + dist.get_rank()).item().hex() for _ in range(8)]
        breaks = sum(counters["graph_break"].values())
        compiled = dict(counters["stats"]), breaks, sum(map(len, guard_failures.values()))
        pickle.loads(pickle.dumps((optimizer, copy.deepcopy(model.module))))

        def reduce(asynchronous):
            tensor = torch.ones(4)
            dist.all_reduce(tensor, async_op=asynchronous)
            return weakref.ref(tensor.untyped_storage())

        for storage in (reduce(False), reduce(True)):
            wait_for(lambda: storage() is None, "the tensor to be freed")
        dist.barrier()
        if dist.get_rank() == 0:
            print("result", losses, compiled, random.random())
        dist.destroy_process_group()
    """
    results = []
    for wrapped in (False, True):
        with Job(tmp_path / str(wrapped), script, 2, "plain", PATIENT, wrapped=wrapped) as job:
            job.ends_silently()
            results.append([line for line in job.output().splitlines() if line[:6] == "result"])
    assert results[0] == results[1] != []


def test_groups_that_are_destroyed_leave_no_series(tmp_path):
    script = """
        import gate, torch, torch.distributed as dist
        for _ in range(2):
            if dist.is_initialized():
                dist.destroy_process_group()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        # Bare torch 2.6 can deadlock if a group is freed while its thread frees a tensor.
        kept = torch.ones(1)
        for _ in range(600):
            group = dist.new_group()
            dist.all_reduce(kept, group=group)
            dist.destroy_process_group(group)
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        gate.wait()
    """
    with Job(tmp_path, script, 1, "python", PATIENT) as job:
        job.at_gate()
        job.sees({0: 1}, COMPLETED, group="group[0]#601")
        groups = {sample.labels["group"] for sample in job.samples(ISSUED)}
        assert groups == {"default_pg#2", "group[0]#601"}
        job.ends_silently()


def test_a_recv_stays_pending_though_it_is_polled_before_the_job_has_its_work(tmp_path):
    script = """
        import time, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            if hasattr(dist.group.WORLD, "register_post_hook"):  # holds up the call's return
                for number in (1, 1 << 40):
                    dist.group.WORLD.register_post_hook(number, lambda _: time.sleep(0.3))
            dist.recv(torch.ones(1), 1)
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT) as job:
        job.at_gate()
        job.until(lambda: job.samples("pytorch_rank_pending", rank=0, op="recv"), "the recv", 30)


def test_ddps_buckets_are_counted_timed_and_have_their_size_while_they_wait(tmp_path):
    script = """
        import gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(300):
            loss = model(torch.ones(2, 4)).sum()
            if step == 299 and dist.get_rank() == 1:
                gate.wait("late")
            loss.backward()
            optimizer.step()
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT) as job:
        job.at_gate(1, "late")
        bucket = {"rank": 0, "signature": "all_reduce(float32[20])"}
        job.until(lambda: job.samples("pytorch_rank_pending", **bucket), "the bucket", 30)
        job.until(lambda: job.by_rank("pytorch_rank_quiet_seconds")[0] > 2, "a long wait")
        quick = job.by_rank(BUCKET, op="all_reduce", le=1.0)
        job.release("late")
        job.at_gate(2)
        job.sees({0: 300, 1: 300}, CALLS, op="all_reduce")
        assert job.by_rank(ISSUED) == job.by_rank(COMPLETED)
        assert job.by_rank(BUCKET, op="all_reduce", le=1.0)[0] == quick[0] > 0
        job.ends_silently()

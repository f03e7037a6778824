"""DDP's gradient buckets on Gloo, which C++ issues and waits for."""

import json
import signal

import pytest

from tests.support.job import PATIENT, Job

CALLS = "pytorch_collective_duration_seconds_count"
ISSUED, COMPLETED = "pytorch_collectives_issued_total", "pytorch_collectives_completed_total"
TRAINING = """
        import ctypes, os, signal, gate, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()

        for _ in range(5):
            step()
"""
LIMIT = {"HANG_EXPORTER_IDLE_LIMIT": "5"}
FREEZES = {
    "stopped": f"os.kill(os.getpid(), {signal.SIGSTOP.value})",
    "gil_held": "ctypes.PyDLL(None).sleep(600)",
}


@pytest.mark.parametrize("state", FREEZES)
def test_a_rank_that_freezes_as_it_issues_a_bucket_is_absent_and_no_mismatch(tmp_path, state):
    script = f"""{TRAINING}
        if rank == 1:
            def freeze(_):
                open("go", "w").close()
                {FREEZES[state]}
            dist.group.WORLD.register_post_hook(1 << 40, freeze)
        else:
            gate.wait()
        while True:
            step()
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert incident["ranks"][1]["state"] == state
        assert not job.samples("pytorch_rank_pending", rank=1)


def test_a_rank_that_is_stopped_right_after_a_step_has_nothing_pending(tmp_path):
    script = f"""{TRAINING}
        if rank == 1:
            {FREEZES["stopped"]}
        step()
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert incident["ranks"][1]["pending"] == []


def test_a_bucket_that_is_stuck_between_the_hooks_gets_its_size(tmp_path):
    script = f"""{TRAINING}
        dist.group.WORLD.register_pre_hook(1 << 40, lambda _: gate.wait())
        step()
        dist.destroy_process_group()
    """
    with Job(tmp_path, script, 1, "plain", PATIENT) as job:
        job.at_gate()
        signature = "all_reduce(float32[20])"
        job.until(lambda: job.samples("pytorch_rank_pending", signature=signature), "its size", 30)
        job.ends_silently()


def test_each_bucket_has_the_line_of_its_own_backward_pass(tmp_path):
    script = f"""{TRAINING}
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
        for _ in range(3):
            model(torch.ones(64)).sum().backward()  # first
            model(torch.ones(64)).sum().backward()  # second
        gate.wait()
    """
    with Job(tmp_path, script, 1, "plain", PATIENT) as job:
        job.at_gate()
        job.until(lambda: job.by_rank(COMPLETED) == job.by_rank(ISSUED) != {}, "their ends")
        job.command_json("dump")
        (path,) = (tmp_path / "evidence").rglob("dump-*.json")
        lines = [
            f"{frame['file']}:{frame['line']}"
            for operation in json.loads(path.read_text())["ranks"][0]["recent"][-4:]
            for frame in operation["stack"]
            if frame["file"] == str(job.script)
        ]
        assert lines == [job.line_of("first")] * 2 + [job.line_of("second")] * 2


def test_another_collective_from_autograd_is_not_counted_as_a_bucket(tmp_path):
    script = f"""{TRAINING}
        for _ in range(3):
            part, name = torch.ones(2, requires_grad=True), dist.group.WORLD.group_name
            whole = torch.ops._c10d_functional_autograd.all_gather_into_tensor(part, 2, name)
            torch.ops._c10d_functional.wait_tensor(whole).sum().backward()
            step()
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT) as job:
        job.at_gate(2)
        job.sees({0: 3, 1: 3}, CALLS, op="reduce_scatter")
        job.sees({0: 8, 1: 8}, CALLS, op="all_reduce")

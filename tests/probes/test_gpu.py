"""Real NCCL. These are skipped without a GPU, and two ranks need two."""

import subprocess
from functools import cache

import pytest

from tests.support.job import PATIENT, Job

START = """
        import os, time, exporter, gate, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        one = torch.ones(1, device="cuda")
        dist.all_reduce(one)
        torch.cuda.synchronize()
        exporter.step(1)
"""
TIMED = {"TORCH_NCCL_ENABLE_TIMING": "1", "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
LIMIT = TIMED | {"HANG_EXPORTER_IDLE_LIMIT": "5"}


@cache
def gpus():
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.count(b"GPU ")
    except OSError:
        return 0


one_gpu = pytest.mark.skipif(gpus() < 1, reason="needs a GPU")
two_gpus = pytest.mark.skipif(gpus() < 2, reason="needs two GPUs")


@one_gpu
def test_counts_device_times_and_a_graph_capture(tmp_path):
    script = f"""{START}
        for asynchronous in (False, True) * 50:
            dist.all_reduce(one, async_op=asynchronous)
        torch.cuda.synchronize()
        gate.wait("counted")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(one)
            time.sleep(2)  # our thread polls meanwhile
        graph.replay()
        torch.cuda.synchronize()
        gate.wait()
        del graph
        dist.destroy_process_group()
    """
    with Job(tmp_path, script, 1, "plain", PATIENT | TIMED) as job:
        job.at_gate(name="counted")
        job.sees({0: 101}, "pytorch_collectives_completed_total")
        job.until(lambda: job.samples("pytorch_collective_device_seconds_count"), "device times")
        job.release("counted")
        job.at_gate()
        assert job.by_rank("pytorch_collectives_issued_total") == {0: 101}
        job.ends_silently()


@two_gpus
def test_batched_sends_complete_and_an_absent_rank_is_named(tmp_path):
    script = f"""{START}
        swap = [dist.P2POp(dist.isend, one, 1 - rank), dist.P2POp(dist.irecv, one * 0, 1 - rank)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        torch.cuda.synchronize()
        if rank == 1:
            time.sleep(600)  # culprit
        dist.all_reduce(one)  # issued
        one.item()
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert [r["site"] for r in incident["ranks"]] == [
            job.line_of(m) for m in ("issued", "culprit")
        ]
        assert job.by_rank("pytorch_collectives_completed_total") == {0: 3, 1: 3}


@two_gpus
def test_a_stuck_gpu_is_named_or_nobody_is(tmp_path):
    script = f"""{START}
        print("classic:", hasattr(dist.group.WORLD._get_backend(one.device), "uid"))
        if rank == 1:
            torch.cuda._sleep(10**12)
        dist.all_reduce(one)
        one.item()
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        expected = ("absent", [1]) if "classic: True" in job.output() else ("transport", [])
        assert (incident["cause"], incident["culprits"]) == expected

"""The NCCL path, on a CPU backend that returns when a call is queued and completes it later."""

import pytest

from tests.support.job import PATIENT, Job

LIMIT = {"HANG_EXPORTER_IDLE_LIMIT": "4"}
both_kinds = pytest.mark.parametrize("classic", [True, False], ids=["classic", "nccl2"])


def start(classic):
    return f"""
        import time, weakref, exporter, gate, nccl_like, torch, torch.distributed as dist
        nccl_like.init({classic})
        rank, one = dist.get_rank(), torch.ones(1)
        dist.all_reduce(one)
        nccl_like.stream.join()
        exporter.step(1)
    """


@both_kinds
def test_queued_is_not_completed_and_batches_end_as_one(tmp_path, classic):
    script = f"""{start(classic)}
        from exporter.probes import flight_recorder
        from tests.support.waiting import wait_for
        flight_recorder.INTERVAL = exporter._installation.probe.flight_recorder._due = 0
        if rank == 1:
            gate.wait("late")
        for _ in range(5):
            dist.all_reduce(one)
        dist.all_reduce(kept := torch.ones(1), async_op=True).wait()
        swap = [dist.P2POp(op, torch.ones(1), 1 - rank) for op in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        storage = weakref.ref(kept.untyped_storage())
        del kept, work
        nccl_like.stream.join()
        wait_for(lambda: storage() is None, "the tensor to be freed")
        gate.wait()
    """
    with Job(tmp_path, script, 2, "plain", PATIENT | {"TORCH_NCCL_ENABLE_TIMING": "1"}) as job:
        job.at_gate(name="late")
        job.sees({0: 9, 1: 1}, "pytorch_collectives_issued_total")
        job.until(lambda: job.samples("pytorch_rank_pending", rank=0, seq=2), "rank 0 to wait")
        assert job.by_rank("pytorch_collectives_completed_total") == {0: 1, 1: 1}
        job.release("late")
        job.at_gate(2)
        job.sees({0: 9, 1: 9}, "pytorch_collectives_completed_total")
        job.sees({0: 7, 1: 7}, "pytorch_collective_device_seconds_count", op="all_reduce")
        assert job.by_rank("pytorch_collective_device_seconds_sum")[0] == pytest.approx(0.28)
        job.until(lambda: not job.samples("pytorch_rank_pending"), "nothing to be pending")
        job.ends_silently()


@both_kinds
def test_a_host_that_runs_ahead_and_spins_is_waiting_where_it_issued(tmp_path, classic):
    script = f"""{start(classic)}
        if rank == 1:
            time.sleep(600)  # culprit
        for step in range(2, 5):
            dist.all_reduce(one)  # issued
            exporter.step(step)
        nccl_like.synchronize(one)
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        waiter, culprit = incident["ranks"]
        assert (waiter["state"], waiter["computing"]) == ("waiting", False)
        assert [op["seq"] for op in waiter["pending"]] == [2, 3, 4]
        assert (waiter["site"], culprit["site"]) == (job.line_of("issued"), job.line_of("culprit"))


def test_a_rank_whose_gpu_is_stuck_is_named_though_its_host_has_queued_the_collective(tmp_path):
    script = f"""{start(True)}
        if rank == 1:
            nccl_like.block_stream(600)
        dist.all_reduce(one)
        nccl_like.synchronize(one)
    """
    with Job(tmp_path, script, 2, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert "its GPU has not started all_reduce #2" in incident["summary"]


def test_groups_queued_in_opposite_orders_are_a_cycle(tmp_path):
    script = f"""{start(False)}
        first, second = dist.new_group(), dist.new_group()
        for group in (second, first) if rank == 2 else (first, second):
            dist.all_reduce(one, group=group)
        nccl_like.synchronize(one)
    """
    with Job(tmp_path, script, 3, "plain", LIMIT) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("cycle", [2])

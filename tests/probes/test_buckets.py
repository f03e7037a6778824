"""DDP's buckets are described and polled a moment after their issue. That moment does no harm."""

import json
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from exporter import board
from exporter.diagnosis.history import first_divergences
from exporter.model.snapshots import Operation, Rank
from exporter.probes import buckets, completion
from exporter.probes.alarm import Alarm
from exporter.probes.board_writer import BoardWriter
from exporter.probes.completion import Completions
from exporter.probes.recorder import Group, Recorder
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


def test_a_rank_that_steps_and_is_stopped_amid_a_poll_has_nothing_pending(tmp_path):
    script = f"""{TRAINING}
        import threading
        def stall(work, training=threading.get_ident(), ask=dist.Work.is_completed):
            if threading.get_ident() == training:
                return ask(work)
            polling.set()
            threading.Event().wait()
        if rank == 1:
            polling, dist.Work.is_completed = threading.Event(), stall
            while not polling.is_set():
                model(torch.ones(2, 4)).sum().backward()
                polling.wait(1)
            optimizer.step()
            {FREEZES["stopped"]}
        while True:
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


@pytest.mark.parametrize(
    ("others", "sides"),
    [
        ([("all_reduce", 8)], None),
        ([("barrier", None)], [(0,), (1,)]),
        ([("all_reduce", 4), ("all_reduce", 8), ("all_reduce", 8)], [(1,), (0, 2, 3)]),
    ],
)
def test_a_bucket_of_unknown_size_differs_only_from_other_kinds_of_collective(others, sides):
    ranks = [
        Rank(rank=number, recent=(Operation("default_pg", op, 1, size=size),))
        for number, (op, size) in enumerate([("all_reduce", None), *others])
    ]
    found = [[side.ranks for side in each.sides] for each in first_divergences(ranks)]
    assert found == ([sides] if sides else [])


@pytest.fixture
def issued(monkeypatch):
    """One bucket, whose arguments name their op plainly."""
    monkeypatch.setattr(buckets.torch_api, "hook_op_reader", lambda: lambda args: args.op)
    writer, group = BoardWriter(), Group(1, 0, "default_pg", range(2))
    completions = Completions(Recorder(writer), poll_within=Mock())
    call = completions.recorder.issue(group, board.ALL_REDUCE, None, -1, -1, False)
    tensor = Mock(is_meta=False, dtype="float32", numel=lambda: 4)
    before = Mock(op=board.ALL_REDUCE, input_tensors=[tensor], root=-1)
    completions.buckets.add(call, before, Mock())
    yield completions, call, before
    writer.abandon()


def test_a_bucket_ends_before_the_step_that_follows_it(issued, monkeypatch):
    completions, (_, group, _, issued_at), _ = issued
    reals = completions.recorder.reals
    for later in (0.002, 0.009):
        reals[board.LAST_STEP_AT] = issued_at + later
        completions.on_step()
    monkeypatch.setattr(completion, "time", Mock(monotonic=lambda: issued_at + 0.016))
    completions.poll()
    sums = group.histograms[board.ALL_REDUCE] + board.SUMS
    assert sum(reals[sums : sums + board.SUMS]) == pytest.approx(0.001)


def test_a_supposed_bucket_that_outlasts_a_step_is_pending_like_any_call(issued):
    completions, (at, _, _, issued_at), _ = issued
    recorder = completions.recorder
    completions.buckets.unread[0][2].work.is_completed.return_value = False
    completions.poll()
    assert recorder.cells[at] == board.BUCKET
    recorder.reals[board.LAST_STEP_AT] = issued_at + 0.001
    completions.poll()
    assert recorder.cells[at] == board.IN_FLIGHT


@pytest.mark.parametrize("op", [board.SEND, None])
def test_a_supposed_bucket_that_is_no_collective_gives_its_position_back(issued, op):
    completions, (_, group, _, _), before = issued
    before.op = op
    completions.poll()
    assert completions.recorder.cells[group.base + board.POSITION] == 0
    assert group.only_reduces is False


def test_a_bucket_that_cannot_be_read_costs_a_warning_and_does_not_stay_pending(issued, capsys):
    completions, (at, group, _, _), before = issued
    del before.input_tensors
    completions.poll()
    assert (completions.recorder.cells[at], group.only_reduces) == (board.DONE, False)
    assert "cannot record the sizes of DDP's buckets" in capsys.readouterr().err


def test_a_copied_record_is_what_a_new_one_would_be():
    """Whatever changes between two buckets: group, line, caller, thread, exception or heap."""
    writer, rng = BoardWriter(), random.Random(1)
    recorder = Recorder(writer)
    recorder.issue_copy = Mock(wraps=recorder.issue_copy)
    issuer = buckets.Buckets(recorder)

    def read(call):
        record = board.Record._make(board.RECORD.unpack_from(writer.board.memory, call[0] * 8))
        recorder.complete(call)
        assert record.issued_at == call[3] == recorder.last_issue
        texts = {name: writer.board.fetch(getattr(record, name)) for name in ("stack", "exception")}
        return record._replace(**texts, issued_at=0)

    def compare(group, frame):
        stack = recorder.stacks.capture(frame)
        new = read(recorder.issue(group, board.ALL_REDUCE, None, -1, -1, False, stack))
        bucket = read(issuer.issue(group, threading.get_ident(), frame))
        assert bucket == new._replace(seq=new.seq + 1)
        assert writer.cells[group.base + board.ISSUED] == bucket.seq

    def backward(group, line, depth):
        if depth:
            backward(group, line, depth - 1)
        elif line:
            compare(group, sys._getframe())
        else:
            compare(group, sys._getframe())

    def train(group, line, depth, handling):
        try:
            if handling:
                raise KeyError(handling)
        except KeyError:
            compare(group, parked.gi_frame)  # the same frames as below
        else:
            compare(group, parked.gi_frame) if line == "parked" else backward(group, line, depth)

    parked = (_ for _ in ())
    choices = {
        "group": [Group(1, 0, "a", range(2)), Group(2, 1, "b", range(2))],
        "line": [False, True, "parked"],
        "depth": [0, 1],
        "handling": ["", "", "one", "another"],
    }
    now = {name: values[0] for name, values in choices.items()}
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for _ in range(1000):
            if (name := rng.choice([*choices, *[None] * 8])) is not None:
                now[name] = rng.choice(choices[name])
            if rng.random() < 0.02:
                for _ in range(20):
                    writer.board.store("x" * 60_000)
            (first if rng.random() < 0.9 else second).submit(train, **now).result()
    assert 100 < recorder.issue_copy.call_count < 900
    writer.abandon()


def test_an_alarm_rings_once():
    alarm = Alarm()
    alarm.open()
    alarm.set(0.001)
    began = time.monotonic()
    alarm.wait(60)
    rang = time.monotonic()
    alarm.wait(0.05)
    assert rang - began < 60
    assert time.monotonic() - rang >= 0.05
    alarm.close()


@pytest.mark.parametrize("waits", [0, 2])
def test_an_alarm_leaves_alone_a_file_that_has_taken_its_descriptor(tmp_path, waits):
    (path := tmp_path / "data").write_bytes(b"the job's own")
    alarm = Alarm()
    alarm.open()
    taken = alarm._descriptor
    with open(path, "rb") as file:
        os.dup2(file.fileno(), taken)
    began = time.monotonic()
    for _ in range(waits):
        alarm.wait(0.05)
    assert time.monotonic() - began >= 0.05 * (waits - 1)  # it does not spin
    alarm.close()
    assert os.read(taken, 100) == b"the job's own"
    os.close(taken)

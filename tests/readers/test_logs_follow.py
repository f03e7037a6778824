"""Following a log that is written, rotated and truncated under the reader."""

import os
import time
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.readers.logs import follow
from exporter.readers.logs.lines import Splitter
from exporter.readers.logs.source import size_and_checksum
from tests.support.training_logs import RECORDED, Followed, bar, inner, megatron
from tests.support.waiting import wait_for

SEEDED = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SLOW = r"^(?:n (?P<step>\d+)|(a|aa)+$)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def log(path):
    return Followed(path).add(megatron(100) + megatron(200))


def until(log, condition):
    wait_for(lambda: log.poll() or condition(), lambda: vars(log), interval=0)


def test_a_log_that_is_not_there_yet(path):
    log = Followed(path)
    assert log.step is None and log.fault == f"cannot read {path}: No such file or directory"
    assert "no step line so far (tried Megatron-LM, Transformers" in log.add("starting\n").fault
    log.add(megatron(1) + megatron(2) + megatron(3))
    assert (log.counts, log.total, log.fault, log.idle_for) == ((3, 3, 0), 5000, "", 0)


def test_history_gives_the_step_and_its_age_but_counts_nothing(path):
    path.write_text(megatron(100) + megatron(200) + megatron(100))
    os.utime(path, (time.time() - 900,) * 2)
    log = Followed(path)
    assert log.counts == (100, 0, 0) and 900 <= log.idle_for < 1000
    assert log.add(megatron(110)).counts == (110, 10, 0) and log.idle_for == 0


@pytest.mark.parametrize(
    ("old", "mode", "counts"), [("", "a", (2, 2, 0)), ("-", "a", (2, 1, 1)), ("-", "w", (2, 2, 0))]
)
def test_steps_written_between_the_start_and_the_first_poll_count(path, old, mode, counts):
    if old:
        path.write_text(megatron(900))
    size, checksum = size_and_checksum(path)
    with open(path, mode) as file:
        file.write(megatron(1) + megatron(2))
    assert Followed(path, old_size=size, old_checksum=checksum).counts == counts


def test_a_resumed_run_is_not_credited_with_the_steps_before_it(path):
    assert Followed(path).add(megatron(4001) + megatron(4002)).counts == (4002, 2, 0)


def test_a_restart_steps_back_and_the_total_finishes(log):
    assert log.add(megatron(150) + megatron(160)).counts == (160, 210, 1)
    assert log.add(megatron(5000)).finished
    assert not log.add(megatron(1)).finished and log.step_backs == 1


def test_only_a_change_is_progress(path):
    log = Followed(path).add(bar(4, 9) + inner(1, 5))
    before = log.progress
    assert log.add(inner(1, 5) + bar(4, 9, seconds=30) + "\nstill here\n").progress == before
    assert log.add(inner(2, 5)).progress > before and log.counts == (4, 1, 0)


def test_an_evaluations_lines_are_progress(log):
    before = log.progress
    assert log.add("Evaluating iter 1/10\n").progress > before and log.step == 200


def test_half_a_line_waits_for_its_other_half(path):
    log = Followed(path, pattern=r"n (?P<step>\d+)").add("n 9\nn 10")
    assert log.step == 9
    assert log.add("0 loss").counts == (100, 92, 0)


def test_rotation_loses_no_line(log, path):
    with open(path, "a", buffering=1) as writer:
        path.rename(path.with_suffix(".1"))
        writer.write(megatron(300))
        assert (log.settle().step, log.fault) == (300, "")
        path.touch()
        writer.write(megatron(400))
        assert log.settle().step == 400
        writer.write(megatron(350))
    assert log.add(megatron(500)).counts == (500, 550, 1)


@pytest.mark.parametrize("lines", [1, 2, 5])
def test_a_file_written_anew_is_read_from_its_start_whatever_its_size(log, lines):
    text = "".join(megatron(10 + number) for number in range(lines))
    assert log.add(text, mode="wb").counts == (9 + lines, 199 + lines, 1)


def test_truncation_under_a_writer_that_keeps_its_offset(log, path):
    with open(path, "r+b", buffering=0) as writer:
        writer.seek(0, os.SEEK_END)
        os.truncate(path, 0)
        assert log.settle().step == 200
        writer.write(megatron(300).encode())
    assert log.settle().counts == (300, 300, 0)


def test_a_longer_copy_put_in_its_place_is_not_read_twice(log, path):
    (copy := path.with_name("copy")).write_text(path.read_text() + megatron(300))
    copy.replace(path)
    assert log.settle().counts == (300, 300, 0)


def test_another_trainer_may_take_the_file_over(log):
    assert log.add("iter 7: loss 1.0\n", mode="wb").step == 7


def test_a_deleted_log_is_a_fault_until_it_is_back(log, path):
    path.unlink()
    assert "No such file" in log.settle().fault and log.step == 200
    assert (log.add(megatron(300)).counts, log.fault) == ((300, 300, 0), "")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_file_is_a_fault(path, make):
    make(path)
    assert Followed(path).fault == f"cannot read {path}: it is not a regular file"


def test_gigabytes_of_history_are_not_read(path):
    with open(path, "wb") as file:
        file.write(megatron(1).encode())
        file.seek(64 << 30)  # sparse
        file.write(f"\n{megatron(4000)}".encode() + (b"." * 999 + b"\n") * 3000)
    log = Followed(path)
    until(log, lambda: log.step)
    assert log.counts == (4000, 0, 0)


def test_a_flood_is_skipped(log, path, monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.02)
    os.truncate(path, 64 << 30)
    log.add("\n" + megatron(900))
    until(log, lambda: log.step == 900)
    assert log.counts == (900, 900, 0)


def test_an_endless_line_takes_no_memory():
    splitter, piece = Splitter(), "x" * 65536
    tracemalloc.start()
    lines = [line for _ in range(500) for line in splitter.feed(piece)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines == [] and peak < 1 << 20


def test_a_slow_pattern_is_a_fault_and_the_reader_keeps_up(path, monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.02)
    log = Followed(path, pattern=SLOW).add(("a" * 999 + "!\n") * 50_000)  # 40 minutes of matching
    assert "--step-pattern is too slow" in log.fault
    log.add("n 7\n")
    until(log, lambda: log.step == 7)
    assert log.fault == ""


@SEEDED
@given(
    st.sampled_from(["transformers", "transformers-resumed", "lightning", "lightning-resumed"]),
    st.lists(st.integers(1, 400), min_size=1, max_size=20),
)
def test_a_real_log_reads_the_same_in_whatever_pieces_it_arrives(tmp_path_factory, name, sizes):
    data = (RECORDED / f"{name}.log").read_bytes()
    log = Followed(tmp_path_factory.mktemp("pieces") / "log")
    with open(log.path, "wb", buffering=0) as file:
        while data:
            sizes = [*sizes[1:], size := sizes[0] + 10]
            data, before = data[file.write(data[:size]) :], (log.steps, log.progress)
            log.poll()
            assert log.steps >= before[0] and log.progress >= before[1]
    assert (log.settle().step, log.finished) == (12 if name.startswith("t") else 15, True)
    assert log.step_backs == name.endswith("resumed")


PIECES = [
    *(
        b"\r",
        b"\n",
        b"\x1b[A",
        b"\x1b",
        b"\0",
        b"\xff",
        b"0",
        b"9" * 5000,
        b"/",
        b" ",
        b"]",
        b"3: ",
    ),
    *(b"[rank1]:", b"Epoch 2: ", b"{'loss': 1}", b"global_step=", b"step: ", "²٣".encode()),
    *(text.encode() for text in (bar(0, 4), bar(4, 4, 9), bar(7, 3), inner(1, 2), megatron(3, 0))),
]


@SEEDED
@given(
    st.lists(st.sampled_from(PIECES), max_size=60),
    st.sampled_from([None, r"(?P<step>\S+)/(?P<total>\S*)"]),
    st.sampled_from([None, -1, 1]),
)
def test_no_content_breaks_the_reader(tmp_path_factory, pieces, pattern, rank):
    log = Followed(tmp_path_factory.mktemp("any") / "log", pattern=pattern, step_rank=rank)
    for piece in pieces:
        assert not log.add(piece).fault.startswith("cannot read")
        assert log.step is None or 0 <= log.step < 10**15

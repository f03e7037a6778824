"""The small pure parts: ranges, the board's text, stacks as text, activity and limits."""

import json
import os
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter import board
from exporter.diagnosis.origins import Roots, to_stack
from exporter.diagnosis.stacks import idle_by_design, library_frame, merge_stacks, site_frame
from exporter.model.codec import decode, encode
from exporter.model.snapshots import Frame, Group, Incident, Operation, Rank
from exporter.outputs import files, text
from exporter.probes import completion
from exporter.probes.board_writer import BoardWriter
from exporter.probes.completion import Completions
from exporter.probes.recorder import Group as PlaceOnBoard
from exporter.probes.recorder import Recorder
from exporter.ranges import format_ranks, parse_ranks
from exporter.settings import Settings
from exporter.watcher.sources.torch_handlers import TorchCounters
from exporter.watcher.state.activity import Usage, judge
from exporter.watcher.state.limits import Limits
from tests.support.layouts import Layout

seeded = settings(derandomize=True, deadline=None)
SITE = "/env/lib/python3.12/site-packages"


@seeded
@given(st.sets(st.integers(0, 60)), st.booleans())
def test_ranges_round_trip(ranks, compact):
    assert parse_ranks(format_ranks(ranks, compact=compact)) == tuple(sorted(ranks))


def test_ranges_are_short_and_bounded():
    assert format_ranks(set(range(1024)) - {7}) == "0-6, 8-1023"
    assert format_ranks(range(3, 16384, 8), compact=True) == "3-16379/8"
    with pytest.raises(ValueError, match="at most"):
        parse_ranks("0-9999999")


@seeded
@given(st.lists(st.integers(0, 60_000), min_size=1, max_size=60))
def test_the_heap_gives_back_an_item_or_nothing_but_never_another(sizes):
    shared, descriptor = board.create()
    items = [[number, "x" * size] for number, size in enumerate(sizes)]
    references = [shared.store(item) for item in items]
    assert all(shared.fetch(r) in (item, None) for r, item in zip(references, items, strict=True))
    assert shared.fetch(references[-1]) == items[-1]
    shared.write(board.FACTS, {"whole": True})
    shared.memory[board.FACTS.offset + 10] ^= 1
    assert shared.read(board.FACTS) is None
    shared.close()
    os.close(descriptor)


def test_an_incident_survives_json():
    layout = Layout(2, 2, 2)
    del layout.programs[3][2:]
    incident = Incident(cause="absent", culprits=(3,), ranks=tuple(layout.run(40)))
    assert decode(Incident, json.loads(json.dumps(encode(incident)))) == incident


def stack(*places):
    return to_stack([(file, 1, function) for file, function in places], Roots())


def test_the_site_is_the_users_line_and_the_library_frame_is_added():
    frames = stack(
        ("/env/lib/python3.12/threading.py", "wait"),
        (f"{SITE}/torch/utils/data/dataloader.py", "__next__"),
        (f"{SITE}/lightning/loop.py", "advance"),
        ("/tmp/torchinductor_me/ab/c.py", "call"),
        ("/home/me/torch/train.py", "<module>"),
    )
    assert site_frame(frames).file == "/home/me/torch/train.py"
    assert library_frame(frames).function == "advance"
    assert site_frame(frames[:-1]).function == "advance"
    assert site_frame(frames[:2]) is None


@pytest.mark.parametrize(
    ("places", "resting"),
    [
        ([("/lib/python3.12/selectors.py", "select"), (f"{SITE}/ipykernel/a.py", "start")], True),
        ([("/tmp/ipykernel_1/2.py", "<module>"), (f"{SITE}/IPython/shell.py", "run_code")], False),
        ([(f"{SITE}/ray/_private/worker.py", "main_loop")], True),
        ([("/app/actor.py", "train"), (f"{SITE}/ray/_private/worker.py", "main_loop")], False),
        ([(f"{SITE}/verl/w.py", "go"), (f"{SITE}/ray/f.py", "actor_method_executor")], False),
        ([("/usr/lib/python3.12/pdb.py", "interaction"), ("/app/train.py", "<module>")], True),
        ([("/app/code.py", "<module>")], False),
    ],
)  # fmt: skip
def test_idle_by_design(places, resting):
    assert idle_by_design(stack(*places)) == resting


def test_equal_stacks_merge_with_the_odd_one_first():
    usual, odd = stack(("/a.py", "usual")), stack(("/a.py", "odd"))
    ranks = [Rank(rank=n, stack=odd if n == 7 else usual) for n in range(1024)]
    assert [len(each.ranks) for each in merge_stacks(ranks)] == [1, 1023]
    assert list(text.dump_lines(ranks)) == [
        "Stack of rank 7:",
        "  #0 odd from /a.py:1",
        "Stack of ranks 0-6, 8-1023:",
        "  #0 usual from /a.py:1",
    ]


def test_a_long_stack_loses_its_middle_but_not_its_site():
    frames = tuple(
        Frame("/t.py", n + 1, f"f{n}", "user" if n == 50 else "torch") for n in range(99)
    )
    assert [line.split(" from")[0] for line in text.stack_lines(frames, 4)] == [
        "#0 f0", "#1 f1", "… 48 frames left out", "#50 f50", "… 46 frames left out", "#97 f97",
        "#98 f98",
    ]  # fmt: skip


@seeded
@given(st.text())
def test_users_text_cannot_move_a_terminal_or_leave_the_folder(nasty):
    nasty += "\x1b[2J\n\u202e/../"
    operation = Operation(nasty, "barrier", 1, exception=nasty, stack=(Frame(nasty, 1, nasty),))
    rank = Rank(rank=0, host=nasty, waits=(operation,), stack=operation.stack, site=nasty)
    incident = Incident(run=nasty, cause="absent", summary=nasty, ranks=(rank,), notes=(nasty,))
    for_log = text.for_job_log(text.verdict_lines(incident))
    assert all(line.startswith(text.PREFIX) for line in for_log.splitlines())
    assert (for_log + text.full_report(incident)).replace("\n", "").isprintable()
    assert files.run_folder("/safe", nasty).resolve().parent.name == "safe"


def test_old_dumps_make_way_and_incidents_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_DUMPS", 3)
    files.save(tmp_path / "r" / "incident-old.json", Incident())
    paths = [files.save_dump(str(tmp_path), Incident(run="r", detected_at=n)) for n in range(6)]
    assert sorted((tmp_path / "r").iterdir()) == [*paths[3:], tmp_path / "r" / "incident-old.json"]
    monkeypatch.setattr(files, "MOST_DUMP_BYTES", 1)
    last = files.save_dump(str(tmp_path), Incident(run="r", detected_at=9))
    assert list((tmp_path / "r").glob("dump-*")) == [last]


@pytest.mark.parametrize(
    ("cpu_each_second", "bytes_each_second", "working"),
    [
        ([0.01] * 5, [100] * 5, False),  # a poll loop that logs
        ([0.06] * 5, [0] * 5, True),
        ([0, 0, 0, 0, 0.1], [0] * 5, False),  # a monitor's burst
        ([0, 0, 0, 0, 0.9], [0] * 5, True),
        ([1, 1, 1, 1, 0], [0] * 5, False),  # the work has just ended
        ([0] * 5, [0, 0, 0, 0, 1 << 20], True),
    ],
)
def test_what_counts_as_work(cpu_each_second, bytes_each_second, working):
    samples = [Usage(n, sum(cpu_each_second[:n]), sum(bytes_each_second[:n]), 0) for n in range(6)]
    assert any(judge(samples)) == working


def test_limits():
    def limits_of(limits, started=True, timeout=600, **fields):
        rank = Rank(rank=0, groups={"g": Group("g", "0-1", timeout=timeout)}, **fields)
        rank.waits = (Operation("g", "barrier", 1),)
        limits.apply(rank, Settings(), started, phase_limit=7)
        return rank.idle_limit, rank.busy_limit

    limits = Limits()
    assert limits_of(limits) == (30, 480)
    assert limits_of(limits, started=False, timeout=7200) == (300, 1800)
    assert limits_of(limits, phase="eval") == (7, 7)
    limits.learn(20, ["a.py:1"], was_hang=False)
    limits.learn(100, ["b.py:2"], was_hang=True)
    assert [limits_of(limits, site=site)[0] for site in ("b.py:2", "c.py:3")] == [300, 60]


def test_torchs_busy_time_grows_during_a_call_and_is_not_counted_twice():
    counters, seen = TorchCounters(), []
    for now, active, total in ((0, 1, 0), (4, 1, 0), (6, 0, 5), (8, 1, 5), (10, 1, 5)):
        reply = {"total_calls": 1, "active_count": active, "total_time_us": total * 1_000_000}
        counters.take({"dump": reply, "x.Watchdog__run": reply}, now)
        seen.append(counters.values["dump"].busy_seconds)
    assert seen == [0, 4, 5, 5, 7]
    assert list(counters.values) == ["dump"]


@pytest.mark.parametrize(("runnable", "working"), [(0.95, True), (0.2, False)])
def test_a_rank_that_is_starved_of_cpu_is_working_but_a_delayed_poll_loop_is_not(runnable, working):
    assert judge([Usage(n, 0.02 * n, 0, 0, runnable * n) for n in range(6)]).computing == working


def test_a_polled_collective_ends_halfway_between_the_last_two_polls(monkeypatch):
    writer, work = BoardWriter(), Mock(**{"is_completed.return_value": False})
    recorder, group = Recorder(writer), PlaceOnBoard(1, 0, "default_pg", range(2))
    completions = Completions(recorder, poll_within=Mock())
    call = recorder.issue(group, board.ALL_REDUCE, None, 4, -1, False)
    completions.on_host(call, work)
    monkeypatch.setattr(completion, "time", Mock(monotonic=lambda: call[3] + age))
    age = 1.0
    assert completions.poll() == pytest.approx(0.2)
    age, work.is_completed.return_value = 1.2, True
    completions.poll()
    sums = group.histograms[board.ALL_REDUCE] + board.SUMS
    assert sum(writer.reals[sums : sums + len(board.BUCKETS) + 1]) == pytest.approx(1.1)
    writer.abandon()

"""Stacks and verdicts as text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.model.snapshots import Frame, Incident, Operation, Rank
from exporter.outputs import files, text

seeded = settings(derandomize=True, deadline=None)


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

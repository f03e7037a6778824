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


def test_a_long_stack_keeps_a_librarys_methods_before_wrappers():
    names = [
        ("all_gather", "/torch/distributed_c10d.py", "torch"),
        ("wrapper", "/torch/c10d_logger.py", "torch"),
        ("_gpu_gather", "/accelerate/operations.py", "package"),
        ("verify_operation.<locals>.wrapper", "/accelerate/operations.py", "package"),
        ("Module._call_impl", "/torch/module.py", "torch"),
        ("Trainer._maybe_log", "/transformers/trainer.py", "package"),
        ("Trainer.train", "/transformers/trainer.py", "package"),
        ("<module>", "/train.py", "user"),
    ]
    frames = tuple(Frame(file, 1, function, origin) for function, file, origin in names)
    lines = text.stack_lines(frames, 3, {"/train.py:1": "trainer.train()"})
    assert [line.split(" from")[0].strip() for line in lines if "left out" not in line] == [
        "#0 all_gather", "#2 _gpu_gather", "#5 Trainer._maybe_log", "#6 Trainer.train",
        "#7 <module>", "trainer.train()",
    ]  # fmt: skip

"""Scripts that do not know of us, written with the frameworks that people train with."""

import pytest

from tests.support.job import JOBS, Job

FOLDER = JOBS / "frameworks"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("script", sorted(FOLDER.glob("with_*.py")), ids=lambda path: path.stem),
]


def start(folder, script):
    launcher = "python" if "lightning" in script.name else "torchrun"
    return Job(folder, script, 2, launcher, {"HANG_EXPORTER_IDLE_LIMIT": "8"})


def test_steps_are_counted_and_a_healthy_job_is_silent(tmp_path, script):
    with start(tmp_path, script) as job:
        job.at_gate(2)
        job.sees({0: 12, 1: 12}, "pytorch_steps_total")
        job.ends_silently()


def test_a_blocked_rank_is_named(tmp_path, script):
    lines = (FOLDER / "batches.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("# culprit"))
    with start(tmp_path, script) as job:
        job.at_gate(2)
        job.release("block")
        job.release()
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert incident["ranks"][1]["site"] == f"{FOLDER / 'batches.py'}:{line}"

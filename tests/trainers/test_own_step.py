"""`step` is the number that the trainer itself shows, with no code from the user."""

import pytest

from tests.support.job import JOBS, PATIENT, Job
from tests.trainers import environment

pytestmark = pytest.mark.slow
FOLDER = JOBS / "frameworks"


def resumes_at_20_and_reaches_24(folder, script, args=(), *, steps=4, ranks=1, env=None, **options):
    def job(*more):
        launcher = "plain" if ranks > 1 or env else "python"
        settings = PATIENT | (env or {})
        return Job(
            folder, FOLDER / script, ranks, launcher, settings, args=[*args, *more], **options
        )

    with job() as first:
        assert first.wait(600) == 0
    with job("resume") as resumed:
        resumed.at_gate(ranks, "resumed")
        if env:  # otherwise it is no rank before its first step
            resumed.sees(dict.fromkeys(range(ranks), 20), "pytorch_step")
            resumed.sees(dict.fromkeys(range(ranks), 0), "pytorch_steps_total")
        resumed.release("resumed")
        resumed.at_gate(ranks)
        resumed.sees(dict.fromkeys(range(ranks), 24), "pytorch_step")
        resumed.sees(dict.fromkeys(range(ranks), steps), "pytorch_steps_total")
        resumed.sees(dict.fromkeys(range(ranks), 0), "pytorch_step_backs_total")
        resumed.ends_silently()


def test_transformers(tmp_path):
    resumes_at_20_and_reaches_24(tmp_path, "resumed_transformers.py", env={"LOCAL_RANK": "0"})


def test_lightning(tmp_path):
    resumes_at_20_and_reaches_24(tmp_path, "resumed_lightning.py", ["lightning"])


def test_lightning_under_its_older_name_with_two_optimizers(tmp_path):
    args = ["pytorch_lightning", "manual"]
    resumes_at_20_and_reaches_24(tmp_path, "resumed_lightning.py", args, steps=2)


def test_deepspeed(tmp_path):
    env = {"LOCAL_RANK": "0", "DS_ACCELERATOR": "cpu"}
    env["TORCH_EXTENSIONS_DIR"] = str(environment.FOLDER / "extensions")  # minutes to build
    resumes_at_20_and_reaches_24(
        tmp_path, "resumed_deepspeed.py", env=env, python=environment.PYTHON
    )

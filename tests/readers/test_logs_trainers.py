"""The installed Transformers and Lightning, followed while they write."""

import os
import subprocess
import sys

import pytest

from tests.support.training_logs import RECORDED, Followed, steps
from tests.support.waiting import wait_for


def train(log, trainer, *mode, launcher=()):
    """Follows the run to its end. Standard output is buffered, as it is in a user's job."""
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    script, folder = RECORDED / f"train_{trainer}.py", log.path.parent
    with open(log.path, "ab") as file:
        job = subprocess.Popen(
            [sys.executable, *launcher, script, folder, *mode],
            cwd=folder,
            env=environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            stdout=file,
            stderr=file,
        )
    try:
        wait_for(lambda: log.poll() or job.poll() is not None, log.path.read_text, 300, 0.05)
    finally:
        job.terminate()
    assert job.wait() == (mode == ("crash",)), log.path.read_text()
    return log.settle()


@pytest.mark.parametrize(("trainer", "total"), [("transformers", 12), ("lightning", 15)])
def test_a_whole_run(tmp_path, trainer, total):
    log = train(Followed(tmp_path / "train.log"), trainer)
    assert steps(log.path.read_bytes()) == list(range(1, total + 1))
    assert (log.step, log.step_backs, log.finished, log.fault) == (total, 0, True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "crash", "total"), [("transformers", 10, 12), ("lightning", 13, 15)]
)
def test_a_crash_and_a_resume(tmp_path, trainer, crash, total):
    log = train(Followed(tmp_path / "train.log"), trainer, "crash")
    assert (log.step, log.finished) == (crash, False)
    train(log, trainer, "resume")
    assert (log.step, log.step_backs, log.finished) == (total, 1, True)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "total"), [("transformers", 12), ("lightning", 15)])
def test_behind_torchruns_prefixes(tmp_path, trainer, total):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=1", "--tee=3"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--log-dir={tmp_path}"]
    log = train(Followed(tmp_path / "train.log", step_rank=0), trainer, launcher=torchrun)
    assert b"[default0]:" in log.path.read_bytes()
    assert steps(log.path.read_bytes()) == list(range(1, total + 1))
    assert (log.step, log.step_backs, log.finished) == (total, 0, True)

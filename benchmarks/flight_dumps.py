"""Time and memory of `report` on torch's dumps: `python -m benchmarks.flight_dumps [RANKS]`.

The job is tensor, pipeline and data parallel. Each rank's ring is full, with 2,000 entries, and in
a pickle each entry has a stack of 30 frames. The files need up to 5 GiB in the temporary folder.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.readers.recorded_jobs import RecordedJob

STEPS = 340  # enough to fill the rings of the first and last stages


def measure(*arguments: object) -> str:
    """The memory is that of the command and its children together."""
    command = [sys.executable, "-m", "exporter", "report", *map(str, arguments)]
    before, began, peak = psutil.Process().cpu_times(), time.monotonic(), 0
    with open(Path(str(arguments[0])) / "output", "w") as output:
        process = psutil.Popen(command, stdout=output)
    while process.poll() is None:
        try:
            family = [process, *process.children()]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert process.returncode == 0
    after = psutil.Process().cpu_times()
    cpu = sum(after[2:4]) - sum(before[2:4])
    return f"{time.monotonic() - began:.0f} s, {cpu:.0f} s of CPU, {peak >> 20} MiB"


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 4096
    job, culprit = RecordedJob((8, 8, size // 64), STEPS), size // 3
    job.stop_host(culprit, len(job.programs[culprit]) * (STEPS - 4) // STEPS + 1)
    for form in ("pickle", "json"):
        with tempfile.TemporaryDirectory() as name:
            folder = job.write(Path(name), ahead=25, form=form, depth=28)
            read = sum(path.stat().st_size for path in folder.iterdir())
            print(f"{size} ranks, {read >> 20} MiB as {form}", flush=True)
            print(f"  --json: {measure(folder, '--json')}", flush=True)
            assert json.loads((folder / "output").read_text())["culprits"] == [culprit]
            print(f"  --html: {measure(folder, '--html')}", flush=True)
            assert f"Rank {culprit} has not arrived" in (folder / "output").read_text()

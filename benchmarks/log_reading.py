"""Speed and memory of the log reader: `python -m benchmarks.log_reading [MiB]`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from exporter.readers.logs.follow import LogSteps
from exporter.readers.logs.options import LogOptions

LINE = (
    " [2025-03-01 10:00:00] iteration {:8d}/99999999 | consumed samples: 64 | lm loss: 2.1E+00 |\n"
)
NOISE = "[2025-03-01 10:00:00] INFO loader: opened shard /data/train/part-00017.bin, 4096 rows\n"


def write_log(path: Path, size: int) -> None:
    with open(path, "w") as file:
        for step in range(1, size // (len(LINE.format(0)) + 9 * len(NOISE))):
            file.write(9 * NOISE + LINE.format(step))


def measure(path: Path) -> str:
    command = [sys.executable, "-m", "exporter", "logs", "--once", path]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    speed = path.stat().st_size / 2**20 / (usage.ru_utime + usage.ru_stime)

    log, start = LogSteps(LogOptions(str(path))), time.process_time()
    while log.step is None:
        log.poll()
    found = time.process_time()
    for _ in range(1000):
        log.poll()
    return (
        f"--once {speed:.0f} MiB a CPU second in {usage.ru_maxrss / 1024:.0f} MiB; following finds"
        f" the step in {found - start:.2f} s, and an idle poll takes"
        f" {(time.process_time() - found) * 1000:.0f} µs"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for mebibytes in (32, int(sys.argv[1]) if sys.argv[1:] else 1024):
            write_log(Path(folder, "train.log"), mebibytes << 20)
            print(f"{mebibytes} MiB: {measure(Path(folder, 'train.log'))}")

"""Log lines to test with, and two ways to read them."""

import io
import json
from pathlib import Path

from exporter.readers.logs.follow import LogSteps
from exporter.readers.logs.once import write_steps
from exporter.readers.logs.options import LogOptions

RECORDED = Path(__file__).resolve().parents[1] / "data" / "logs"


def megatron(step, total=5000):
    return f" [2025-03-01 10:00:00] iteration {step:8d}/{total:8d} | consumed samples: 64 |\n"


def bar(done, total, seconds=0, label=""):
    clock = f"{seconds // 60:02}:{seconds % 60:02}"
    return f"\r{label}{100 * done // total:3}%|██   | {done}/{total} [{clock}<00:09,  1.00it/s]"


def inner(done, total):
    return f"\n{bar(done, total)}\x1b[A"


def as_bytes(text):
    return text if isinstance(text, bytes) else text.encode()


def changes(text, **options):
    """What `--once` prints, as (step, total)."""
    output = io.StringIO()
    write_steps(io.BytesIO(as_bytes(text)), LogOptions("log", **options), output, print)
    return [(row["step"], row["total"]) for row in map(json.loads, output.getvalue().splitlines())]


def steps(text, **options):
    return [step for step, _ in changes(text, **options)]


class Followed(LogSteps):
    def __init__(self, path, **options):
        super().__init__(LogOptions(str(path), **options))
        self.path = path
        self.settle()

    def settle(self):
        """Twice, because an unfinished line counts once it has stopped growing."""
        self.poll()
        self.poll()
        return self

    def add(self, text, mode="ab"):
        with open(self.path, mode) as file:
            file.write(as_bytes(text))
        return self.settle()

    @property
    def counts(self):
        return self.step, self.steps, self.step_backs

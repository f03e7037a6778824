"""Trainers that print a line a step."""

import re
from typing import NamedTuple

from exporter.readers.logs.lines import Line
from exporter.readers.logs.track import Track, Trust

_STEP = r"(?P<step>\d{1,15})(?!\d)"
_TOTAL = r"(?P<total>\d{1,15})(?!\d)"

# A line without one of these words is of no use to any trainer here.
WORDS = ("step", "iter", "training is done", "Training ", "Final validation")
EVALUATION = re.compile(
    r"validate step: |Evaluating iter \d|Validation: iteration \d|\bstep \d+: train loss"
)


class Trainer(NamedTuple):
    """The patterns of one trainer's lines."""

    name: str
    step: str
    loose: str = ""  # a weaker form, which other programs print too
    total: str = ""  # a line that announces the total
    end: str = ""


TRAINERS = (  # where a log holds several, the first counts
    Trainer(
        "Megatron-LM",
        rf"(?<!\d, )(?<!Validation: )\biteration +{_STEP}/ *{_TOTAL} *\|",
        end=r"\[after training is done\]",
    ),
    Trainer(
        "verl",
        rf"(?<![\w/])step:{_STEP} - ",
        total=rf"(?:Total training steps: |Training Progress: [^/]{{0,300}}/){_TOTAL}",
        end="Final validation metrics",
    ),
    Trainer(
        "torchtitan",
        rf"(?<!validate )(?<![\w/])step: +{_STEP} +loss:",
        total=rf"\btotal steps {_TOTAL}",
        end="Training completed",
    ),
    Trainer("nanoGPT", rf"\biter {_STEP}: loss", total=rf"^(?:Overriding: )?max_iters = {_TOTAL}"),
    Trainer(
        "NeMo",
        # Its iteration and its total both count from 0.
        rf"Training epoch \d+, iteration {_STEP}/{_TOTAL} \|.{{0,500}}? global_step: (?P=step)\b",
        loose=rf"(?<![\w/])global_step: +{_STEP}",
    ),
    Trainer(
        "DeepSpeed",
        rf"(?<![\w/])step={_STEP}, skipped=",
        loose=rf"(?<!\w)global_step={_STEP}",
    ),
)


def may_be_cut(track: Track, line: Line, end: int, step: int, total: int | None) -> bool:
    """Whether a number that ends at `end` may be the first digits of a longer one.

    That can only be on the last line, and a cut number is too small: a step that moves on, with
    the total unchanged, is believed.
    """
    if line.whole or end < len(line.text):
        return False
    return track.step is not None and (step <= track.step or total != track.total)


class TrainerTrack(Track):
    """Steps from the lines of one known trainer."""

    def __init__(self, trainer: Trainer, step_rank: int | None) -> None:
        super().__init__(trainer.name, step_rank)
        self._step, self._loose, self._total, self._end = (
            re.compile(pattern, re.ASCII) if pattern else None for pattern in trainer[1:]
        )
        self._announced: int | None = None
        self._exact = False  # its own line has been seen, not only the loose one

    @property
    def trust(self) -> Trust:
        doubtful = self.changes == 1 and not self._exact  # such as "loaded global_step: 500"
        return Trust.LOOSE_LINE if doubtful else super().trust

    def read(self, line: Line) -> bool:
        text = line.text
        if self._total and line.whole and (match := self._total.search(text)):
            self._announced = int(match["total"])
        if self._step and (match := self._step.search(text)):
            self._exact = True
            total = match.groupdict().get("total")
            return self.move(int(match["step"]), int(total) if total else self._announced, line)
        if self._loose and (match := self._loose.search(text)):
            step = int(match["step"])
            # DeepSpeed's timer counts from 0 again after a resume, while its engine goes on.
            behind = self._exact and step <= (self.step or 0)
            if behind or may_be_cut(self, line, match.end(), step, self.total):
                return False
            return self.move(step, self.total, line)
        if self._end and self.step is not None and self._end.search(text):
            self.ended = True
        return False

"""Gives each line to every track, and picks the track that shows the training."""

from exporter.ranges import format_ranks
from exporter.readers.logs.bars import BAR_WORDS, Bar, LightningTrack, TransformersTrack, parse_bar
from exporter.readers.logs.lines import Line
from exporter.readers.logs.options import LAST_RANK, LogOptions
from exporter.readers.logs.pattern import PatternTrack
from exporter.readers.logs.track import Track, Trust
from exporter.readers.logs.trainers import EVALUATION, TRAINERS, WORDS, TrainerTrack

_MAX_REMEMBERED = 4096


class Reader:
    """Finds the steps and the other signs of progress in lines."""

    def __init__(self, options: LogOptions) -> None:
        rank = self._rank = options.step_rank
        self.pattern = PatternTrack(options.pattern, rank) if options.pattern else None
        self.words = () if self.pattern else (*WORDS, *BAR_WORDS)
        self.signs = 0  # of progress
        self._transformers, self._lightning = TransformersTrack(rank), LightningTrack(rank)
        self._trainers = [TrainerTrack(trainer, rank) for trainer in TRAINERS]
        megatron, *others = self._trainers
        known = [megatron, self._transformers, self._lightning, *others]
        self.tracks: list[Track] = [self.pattern] if self.pattern else known
        self._last_seen: dict[object, object] = {}
        self._other_ranks: set[int] = set()
        self._rank_seen = False

    @property
    def leader(self) -> Track | None:
        best = max(self.tracks, key=lambda track: (track.trust, not track.stale))
        return None if best.trust is Trust.NONE else best

    def read(self, line: Line) -> None:
        if line.writer and self._rank not in (None, LAST_RANK):
            if line.writer[-1] != self._rank:
                if len(self._other_ranks) < _MAX_REMEMBERED:
                    self._other_ranks.add(line.writer[-1])
                return
            self._rank_seen = True
        if bar := parse_bar(line):
            self._note((line.writer, line.nested, bar.label[-100:], bar.total), bar.done)
        if self.pattern:
            self.signs += not line.nested and self.pattern.read(line)
        else:
            self._recognise(line, bar)

    def explain_no_step(self) -> str:
        if self.pattern and self.pattern.fault:
            return self.pattern.fault
        if self.pattern:
            reason = f"no line matches --step-pattern {self.pattern.source}"
        else:
            names = ", ".join(track.name for track in self.tracks)
            reason = f"no step line so far (tried {names}; another trainer needs --step-pattern)"
        if self._other_ranks:
            ranks = format_ranks(self._other_ranks)[:200]
            which = "also has" if self._rank_seen else "has only"
            reason += f" (--step-rank is {self._rank}; the log {which} lines of rank {ranks})"
        return reason

    def _recognise(self, line: Line, bar: Bar | None) -> None:
        if self._transformers.read(line, bar):
            self._note("loss", line.text)
        self._lightning.read(line, bar)
        if line.nested or not any(word in line.text for word in WORDS):
            return
        if EVALUATION.search(line.text):
            self._note("evaluation", line.text)
            return
        for track in self._trainers:
            self.signs += track.read(line)

    def _note(self, source: object, state: object) -> None:
        """Drawing the same state again is no progress."""
        if self._last_seen.get(source) != state:
            if len(self._last_seen) >= _MAX_REMEMBERED:
                self._last_seen.clear()
            self._last_seen[source] = state
            self.signs += 1

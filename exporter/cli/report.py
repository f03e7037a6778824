"""`hang-exporter report PATH…`: one verdict from the files of many nodes."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence

from exporter.cli import CommandError
from exporter.diagnosis.join import Episode, episodes, join
from exporter.diagnosis.summary import name_ranks
from exporter.model.snapshots import Incident
from exporter.outputs.html.page import html_report
from exporter.outputs.text import full_report, moment, printable
from exporter.readers import incident_files
from exporter.readers.incident_files import BadFile

_MOST_LISTED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="incident and dump files, or folders to search"
    )
    parser.add_argument(
        "--html",
        metavar="FILE",
        nargs="?",
        const="-",
        help="write one self-contained page to FILE, or to standard output",
    )
    parser.add_argument("--run", metavar="NAME", help="read only the files of this run")
    parser.add_argument(
        "--pick", metavar="N", type=int, help="report entry N of the list, not the newest hang"
    )


def main(options: argparse.Namespace) -> int:
    if options.html and options.html.endswith(".json"):
        raise CommandError(f"--html would overwrite {options.html}; put --html after the paths")
    files = _Files(options.paths, options.run)
    while True:
        found = episodes(files.outlines)
        try:
            chosen, incident = _choose(found, files, options.pick)
            break
        except BadFile:  # its outline was sound, and the episodes may differ without it
            files.require_some()
    sources = list(_sources(found, chosen, options.pick))
    if options.html:
        _write(options.html, html_report(incident, sources + files.skipped[:_MOST_LISTED]))
    else:
        _write("-", full_report(incident) + "\n" + "".join(f"{printable(s)}\n" for s in sources))
    return 0


class _Files:
    def __init__(self, paths: Sequence[str], run: str | None) -> None:
        self.skipped: list[str] = []
        self.outlines: dict[str, Incident] = {}
        self._paths = paths
        for name in incident_files.find(paths, self._skip):
            try:
                self.outlines[name] = incident_files.load(name, outline=True)
            except BadFile as error:
                self._skip(name, str(error))
        self.require_some()
        runs = sorted({file.run for file in self.outlines.values()})
        if run is not None and run not in runs:
            known = ", ".join(runs[:_MOST_LISTED])
            raise CommandError(printable(f"no file is of run {run}; there are {known}"))
        self.outlines = {n: file for n, file in self.outlines.items() if run in (None, file.run)}

    def require_some(self) -> None:
        if not self.outlines:
            names, places = " or ".join(incident_files.NAMES), ", ".join(self._paths[:5])
            raise CommandError(printable(f"no readable {names} in {places}"))

    def verdict(self, episode: Episode) -> Incident:
        loaded = []
        for name in episode.files:
            try:
                loaded.append(incident_files.load(name))
            except BadFile as error:
                self._skip(name, str(error))
                del self.outlines[name]
        if len(loaded) < len(episode.files):
            raise BadFile
        return join(loaded)

    def _skip(self, name: str, reason: str) -> None:
        self.skipped.append(f"Skipped {name}: {reason}")
        print(printable(f"hang-exporter: skipped {name}: {reason}"), file=sys.stderr)


def _choose(found: list[Episode], files: _Files, pick: int | None) -> tuple[Episode, Incident]:
    if pick is not None:
        if not 1 <= pick <= len(found):
            raise CommandError(f"--pick {pick}: expected a number from 1 to {len(found)}")
        return found[pick - 1], files.verdict(found[pick - 1])
    for episode in found:
        if episode.may_be_hang:
            incident = files.verdict(episode)
            if incident.cause or len(found) == 1:
                return episode, incident
    return found[0], files.verdict(found[0])


def _sources(found: list[Episode], chosen: Episode, pick: int | None) -> Iterator[str]:
    names = sorted(chosen.files)
    more = f" and {len(names) - 4} more files" if len(names) > 4 else ""
    yield f"Read from {', '.join(names[:4])}{more}"
    if len(found) == 1:
        return
    rule = "the one picked" if pick else "the newest hang or, with none, the newest dump"
    yield f"Of {len(found)} hangs and dumps, this is {rule} (*). --pick N shows another:"
    by_interest = sorted(found, key=lambda each: (each is not chosen, not each.recorded))
    listed = by_interest[:_MOST_LISTED]
    for number, episode in enumerate(found, 1):
        if episode in listed:
            yield f"{'*' if episode is chosen else ' '}{number:3}  {_describe(episode)}"
    if len(found) > len(listed):
        yield f"… and {len(found) - len(listed)} more; --run NAME narrows the list"


def _describe(episode: Episode) -> str:
    file = episode.recorded or episode.first
    world = f" (world {file.world})" if file.world else ""
    what = f"hang ({file.cause})" if file.cause else "dump"
    culprits = f", {name_ranks(file.culprits)}" if file.culprits else ""
    count = f"{len(episode.files)} file{'s' * (len(episode.files) > 1)}"
    return f"{moment(file.detected_at)}  {file.run}{world}  {what}{culprits}  {count}"


def _write(path: str, text: str) -> None:
    if path == "-":
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
        return
    try:  # private, as the files that it is made from are
        descriptor = os.open(os.path.expanduser(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(text)
    except OSError as error:
        raise CommandError(printable(f"cannot write {path}: {error.strerror}")) from None
    print(printable(f"Wrote {path}"))

"""`hang-exporter pack DIR`: write out the rules, dashboards and deployment files."""

import argparse
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

from exporter.cli import CommandError
from exporter.outputs import rules
from exporter.outputs.rules.options import THRESHOLDS, Options

FOLDERS = ("rules", "dashboards", "deploy")
# The generators need the checkout. The rest is left by somebody who runs the stack from one.
LEFT_OUT = ("*.py", "*.pyc", ".*", "targets/*.json")
RECORD = ".hang-exporter-pack.json"  # digests of the last pack, which tell an edit from an upgrade


class Plan(NamedTuple):
    """What writing the pack would do to the files in a folder."""

    write: list[str]
    remove: list[str]  # no longer shipped: an old rule file left behind would still page
    keep: list[str]  # edited by the user, and the same in this pack as in the last
    conflicts: list[str]  # those of `write` and `remove` that hold the user's work


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="made if missing; run again to upgrade it")
    parser.add_argument(
        "--force", action="store_true", help="replace edited files too, keeping each as NAME.bak"
    )
    group = parser.add_argument_group("rules (give these again at each upgrade)")
    thresholds = "; ".join(f"{name}={t.default:g}, {t.meaning}" for name, t in THRESHOLDS.items())
    group.add_argument(
        "--threshold", action="append", default=[], metavar="NAME=NUMBER", help=thresholds
    )
    group.add_argument(
        "--selector", default="", help="""read only series that match, such as 'team="a"'"""
    )
    group.add_argument(
        "--label", action="append", default=[], metavar="NAME=TEXT", help="add it to every alert"
    )
    group.add_argument(
        "--runbook-base",
        default=Options.runbook_base,
        metavar="URL",
        help="where you publish rules/runbooks/ (default: %(default)s)",
    )
    group.add_argument(
        "--xpu-timer-job-label",
        default="",
        metavar="NAME",
        help="the label that tells xpu_timer's jobs apart (default: job_name)",
    )


def main(options: argparse.Namespace) -> int:
    if not options.dir:
        raise CommandError("DIR is empty; use . for the current folder")
    folder = Path(os.path.expanduser(options.dir))
    written = {name: text.encode() for name, text in rules.files(_rule_options(options)).items()}
    try:
        files = shipped()
        files = files | {name: text for name, text in written.items() if name in files}
        plan = _plan(folder, files, options.force)
        if plan.conflicts and not options.force:
            raise CommandError(
                f"nothing was written, because your own changes in {folder} would be lost: "
                f"{', '.join(plan.conflicts)}. Pack into a new folder and compare, or add --force, "
                "which keeps each of yours as NAME.bak"
            )
        _apply(folder, files, plan)
    except OSError as error:
        raise CommandError(
            f"cannot pack into {folder}: {error.strerror} ({error.filename or folder})"
        ) from None
    print(
        f"Wrote {len(plan.write)} of {len(files)} files to {folder}. "
        f"To start the stack: docker compose up -d, in {folder / 'deploy'}"
    )
    return 0


def _rule_options(options: argparse.Namespace) -> Options:
    try:
        thresholds = {name: _number(text) for name, text in _pairs(options.threshold).items()}
        return Options(
            thresholds,
            options.selector.strip(),
            _pairs(options.label),
            options.runbook_base,
            options.xpu_timer_job_label,
        )
    except ValueError as error:
        raise CommandError(str(error)) from None


def _pairs(texts: list[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not value:
            raise ValueError(f"expected NAME=VALUE, not {text!r}")
        pairs[name] = value
    return pairs


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"a threshold is a number, not {text!r}") from None


def shipped() -> dict[str, bytes]:
    """The pack's files by relative path, from the wheel or else from the checkout."""
    package = Path(__file__).resolve().parents[1]
    root = package / "pack" if (package / "pack").is_dir() else package.parent
    if missing := [name for name in FOLDERS if not (root / name).is_dir()]:
        raise CommandError(f"this installation has no {missing[0]}/; install hang-exporter again")
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for name in FOLDERS
        for path in sorted((root / name).rglob("*"))
        if path.is_file() and not any(map(path.match, LEFT_OUT))
    }


def _plan(folder: Path, files: dict[str, bytes], force: bool) -> Plan:
    last = _last_pack(folder)
    plan = Plan([], [], [], [])
    for name in sorted(files.keys() | last.keys()):
        path = folder / name
        new = _digest(files[name]) if name in files else None
        found = _digest(path.read_bytes()) if os.path.lexists(path) else None
        if found == new:
            continue
        edited = found is not None and (found != last.get(name) or path.is_symlink())
        if edited and new == last.get(name) and not force:
            plan.keep.append(name)
            continue
        (plan.write if name in files else plan.remove).append(name)
        if edited:
            plan.conflicts.append(name)
    return plan


def _apply(folder: Path, files: dict[str, bytes], plan: Plan) -> None:
    for name in plan.write:  # first, so that a file in a folder's place stops us with nothing moved
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in plan.conflicts:
        backups = (f"{name}.bak{count if count > 1 else ''}" for count in itertools.count(1))
        backup = next(each for each in backups if not os.path.lexists(folder / each))
        (folder / name).rename(folder / backup)
        print(f"Saved your {name} as {backup}")
    for name in plan.write:
        _replace(folder / name, files[name])
    for name in plan.remove:
        (folder / name).unlink(missing_ok=True)
        print(f"Removed {name}, which is no longer in the pack")
    for name in plan.keep:
        print(f"Kept your edited {name}")
    digests = {name: _digest(content) for name, content in files.items()}
    _replace(folder / RECORD, json.dumps(digests, indent=1).encode() + b"\n")


def _last_pack(folder: Path) -> dict[str, str]:
    """Without a readable record, every file that differs counts as the user's."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return {
        name: digest
        for name, digest in (record.items() if isinstance(record, dict) else ())
        if name.isprintable() and name.split("/")[0] in FOLDERS and ".." not in name.split("/")
    }


def _digest(content: bytes) -> str:
    # An editor or git that only adds a byte-order mark or CRLF has not edited the file.
    plain = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return hashlib.sha256(plain).hexdigest()


def _replace(path: Path, content: bytes) -> None:
    """Write in one step, as Prometheus or Grafana may be reading the folder."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

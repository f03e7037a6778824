"""`hang-exporter report` on files that stand for more memory than it has."""

import json
import subprocess
import sys

import pytest

from tests.support.job import ROOT


def report(folder, megabytes=1500):
    command = ["prlimit", f"--as={megabytes * 10**6}", sys.executable, "-m", "exporter", "report"]
    result = subprocess.run([*command, folder], cwd=ROOT, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert result.returncode == 2
    return result.stderr


def with_groups(rank, count):
    sizes = [1_000_000 - rank * count - number for number in range(count)]
    groups = {f"g{size}": {"name": f"g{size}", "members": f"0-{size}"} for size in sizes}
    return json.dumps({"rank": rank, "world_size": 1 << 20, "groups": groups})


def write(path, ranks):
    path.write_text(f'{{"version": 1, "ranks": [{ranks}]}}')


@pytest.mark.parametrize(
    ("ranks", "limit"),
    [
        (lambda: with_groups(0, 300), "groups with more than 8,388,608 members in all"),
        (lambda: "{}," * 28_000_000 + "{}", "more than 6,000,000 JSON values"),
        (lambda: '{"rank": 0},' * 300_000 + "{}", "more than 262,144 ranks"),
    ],
    ids=["members", "values", "ranks"],
)
def test_a_file_beyond_a_limit_is_refused_by_name(tmp_path, ranks, limit):
    write(path := tmp_path / "dump-1.json", ranks())
    assert f"skipped {path}: it holds {limit}" in report(tmp_path)
    path.unlink()


def test_files_that_pass_a_limit_only_together_are_refused(tmp_path):
    for rank in range(40):
        write(tmp_path / f"dump-{rank}.json", with_groups(rank, 7))
    assert "together hold groups with more than 8,388,608 members" in report(tmp_path)


def test_too_little_memory_for_a_file_within_the_limits_is_said_in_one_line(tmp_path):
    write(tmp_path / "dump-1.json", '{"a": 0},' * 2_900_000 + "{}")
    assert report(tmp_path, 300).startswith("hang-exporter: out of memory")

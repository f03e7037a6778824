"""Which incident files make way for a new one."""

import os
import shutil

import pytest

from exporter.model.snapshots import Incident, Rank
from exporter.outputs import files
from exporter.outputs.retention import prune
from exporter.settings import Settings
from tests.support.job import BLOCKED_RANK, QUICK, Job
from tests.support.privileges import needs_root

HOUR = 3600


@pytest.fixture
def save(tmp_path):
    def save(at, run="llama/7b", kind="incident", host=None, folder=tmp_path):
        name = files.file_name(kind, at, "0123abcd")
        name = name.replace(f"Z-{files.safe_name(files.host_name())}-", f"Z-{host or 'here'}-")
        path = files.run_folder(folder, run) / name
        files.save(path, Incident(run=run, ranks=(Rank(rank=0),)))
        return path

    return save


def everything(folder):
    return {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def test_nothing_is_removed_by_default(tmp_path, save):
    paths = [save(hour * HOUR) for hour in range(5)]
    prune(Settings(dir=str(tmp_path)), paths[-1])
    assert everything(tmp_path) == set(paths)


def test_the_oldest_go_first_of_any_run_and_host_with_their_flight_records(tmp_path, save):
    old = save(0, run="old", host="gone")
    files.replace(old.with_suffix(".flight") / "rank_0", b"record")
    save(HOUR, kind="failure")
    kept = [save(2 * HOUR, kind="failure"), save(3 * HOUR)]
    prune(Settings(dir=str(tmp_path), keep_incidents=2), kept[-1])
    assert everything(tmp_path) == set(kept)
    assert not old.parent.exists()


def test_the_size_counts_flight_records_and_never_costs_the_new_file(tmp_path, save):
    paths = [save(hour * HOUR) for hour in range(4)]
    files.replace(paths[1].with_suffix(".flight") / "rank_0", bytes(100_000))
    prune(Settings(dir=str(tmp_path), keep_size=100_000), paths[3])
    assert everything(tmp_path) == set(paths[2:])
    prune(Settings(dir=str(tmp_path), keep_size=1), paths[2])  # its node's clock is behind
    assert everything(tmp_path) == {paths[2]}


def test_the_files_of_one_hang_on_many_nodes_stay_together(tmp_path, save):
    save(0, host="node-1")
    paths = [save(HOUR + node, host=f"node-{node}") for node in range(4)]
    prune(Settings(dir=str(tmp_path), keep_incidents=1), paths[2])
    assert everything(tmp_path) == set(paths)


def test_what_is_not_ours_stays(tmp_path, save):
    folder, old = tmp_path / "dir", save(0, folder=tmp_path / "dir")
    elsewhere = save(1, run="linked", folder=tmp_path / "elsewhere")
    (folder / "linked").symlink_to(elsewhere.parent)
    shutil.copytree(old.parent, folder / "for-the-ticket")
    shutil.copy(old, old.with_name(f"{old.stem} (copy).json"))
    save(2, folder=folder).write_text('{"notes": "mine"}')
    (link := save(3, folder=folder)).unlink()
    link.symlink_to(old)
    save(4, kind="dump", folder=folder)
    files.replace(old.with_suffix(".flight") / "notes.txt", b"mine")
    newest, before = save(HOUR, folder=folder), everything(tmp_path)
    prune(Settings(dir=str(folder), keep_incidents=1, keep_size=1), newest)
    assert everything(tmp_path) == before - {old}


@needs_root
def test_another_users_file_stays(tmp_path, save):
    os.chown(theirs := save(0), 12345, 12345)
    prune(Settings(dir=str(tmp_path), keep_incidents=1), save(HOUR))
    assert theirs.exists()


def test_a_real_hang_takes_the_place_of_the_oldest(tmp_path, save):
    oldest, newer = (save(at, folder=tmp_path / "evidence") for at in (0, HOUR))
    with Job(tmp_path, BLOCKED_RANK, 2, "plain", QUICK, run_args=["--keep-incidents=2"]) as job:
        job.until(lambda: not oldest.exists(), "the oldest file to go")
        assert newer.exists()
        assert [each["cause"] for each in job.incidents()] == [None, "absent"]

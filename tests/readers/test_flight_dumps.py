"""`hang-exporter report` on real flight-recorder dumps: stored ones, and those of a running job."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from exporter.cli import main
from exporter.model.codec import encode
from exporter.readers import incident_files
from tests.support.job import JOBS, Job, hang_exporter
from tests.support.waiting import wait_for

STORED = Path(__file__).parents[1] / "data" / "flight"
VERDICTS = {
    "gloo-2.13/healthy": (None, []),
    "gloo-2.13/asleep-timeout": ("absent", [2]),
    "gloo-2.13/group_order": ("cycle", [2]),
    "gloo-2.13/mismatch": ("mismatch", [2]),
    "nccl-2.11/healthy": (None, []),
    "nccl-2.11/asleep_after_restart": ("absent", [2]),
    "nccl-2.11/asleep_until_queue_full": ("absent", [2]),
    "nccl-2.11/asleep-blocking": ("absent", [2]),
    "nccl-2.11/asleep_before_batch": ("absent", [2]),
    "nccl-2.11/asleep_before_send": ("absent", [2]),
    "nccl-2.11/both_receive": ("cycle", [1, 2]),
    "nccl-2.11/lost": ("absent", [2]),
    "nccl-2.11/stuck_gpu-timed": ("absent", [2]),
    "nccl-2.16/healthy": (None, []),
    "nccl-2.16/asleep_before_batch": ("absent", [2]),
    "nccl-2.16/both_receive": ("cycle", [1, 2]),
    "nccl-2.16/lost": ("absent", [2]),
    "nccl-2.16/stuck_gpu": ("transport", []),
}


def copy_of(case, folder, keep=list, seconds=60):
    """With the entries that `keep` returns, as if dumped so long after each rank's last call."""
    for source in (STORED / case).iterdir():
        record = json.loads(source.read_text())
        written_at = record["entries"][-1]["time_created_ns"] / 1e9 + seconds
        record["entries"] = keep(record["entries"])
        (folder / source.name).write_text(json.dumps(record))
        os.utime(folder / source.name, (written_at, written_at))
    return folder


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def verdict(found):
    return found["cause"], found["culprits"]


@pytest.mark.parametrize("case", VERDICTS)
def test_a_stored_dump_gives_its_verdict_whenever_it_was_copied(tmp_path, report, case):
    assert verdict(report(copy_of(case, tmp_path))) == VERDICTS[case]
    copied = report(copy_of(case, tmp_path, seconds=1e7))
    assert verdict(copied) == VERDICTS[case]
    assert not any(rank["stalled"] for rank in copied["ranks"])


# Classic NCCL takes a call in which the host is blocked for finished, and so leaves it out.
@pytest.mark.parametrize("case", sorted(VERDICTS.keys() - {"nccl-2.11/both_receive"}))
def test_the_unfinished_entries_are_enough(tmp_path, report, case):
    def unfinished(entries):
        return [entry for entry in entries if entry["state"] != "completed"]

    found = report(copy_of(case, tmp_path, unfinished))
    assert verdict(found) == VERDICTS[case]
    # Finished batches stay among these entries. Only a watchdog's status tells them apart.
    if case.startswith("nccl") and not case.endswith("blocking"):
        assert "last issued" not in found["summary"]


@pytest.mark.parametrize("case", VERDICTS)
def test_a_ring_that_has_wrapped_does_no_harm(tmp_path, report, case):
    assert verdict(report(copy_of(case, tmp_path, lambda all: all[-6:]))) == VERDICTS[case]


def test_a_batch_of_one_that_has_finished_is_not_taken_for_a_stuck_send(tmp_path, report):
    def sends(entries):
        return [e for e in entries if e["state"] != "completed" and "send" in e["profiling_name"]]

    assert verdict(report(copy_of("nccl-2.11/healthy", tmp_path, sends))) == (None, [])


def test_a_batch_of_collectives_counts_where_only_its_end_is_recorded(tmp_path, report):
    def ends(entries):
        end = {"profiling_name": "nccl:coalesced", "input_sizes": [], "output_sizes": []}
        return [e | end if "all_reduce" in e["profiling_name"] else e for e in entries]

    found = report(copy_of("nccl-2.11/lost", tmp_path, ends))
    assert found["summary"].startswith("The GPU of rank 2 has not finished batch #3 of default_pg")


def test_a_rank_that_queued_less_than_its_peers_is_noted_but_not_blamed(tmp_path, report):
    folder = copy_of("nccl-2.11/asleep_until_queue_full", tmp_path)
    assert not report(folder)["notes"]
    record = json.loads((folder / "trace_0.json").read_text())
    record["entries"] = [e for e in record["entries"] if e["collective_seq_id"] < 5]
    (folder / "trace_0.json").write_text(json.dumps(record))
    found = report(folder)
    assert found["culprits"] == [2] and found["notes"][-1].startswith("rank 0 queued fewer calls")


def test_a_call_that_gloo_retired_at_its_timeout_counts_as_unfinished(tmp_path, report):
    copy_of("gloo-2.13/asleep-timeout", tmp_path, seconds=5.5)
    (tmp_path / "trace_2.json").unlink()  # nothing then shows that there is a third rank
    found = report(tmp_path)
    assert found["summary"] == "ranks 0-1 wait in all_reduce #2 of other[0-1]"
    assert found["cause"] is None and "do not say who else is in" in found["notes"][0]


def test_a_running_gloo_job_gives_the_rank_and_its_line_in_every_form(tmp_path, report):
    env = {"TORCH_FR_BUFFER_SIZE": "7", "STEPS": "5"}
    arguments = ("gloo", "asleep_before_send")
    with Job(tmp_path, JOBS / "recorded.py", env=env, args=arguments, wrapped=False) as job:
        wait_for(lambda: len(list(tmp_path.glob("json/*"))) == 3, "the dumps")
        wait_for(lambda: "rank 1 waits in recv" in report(tmp_path / "json")["summary"], "the hang")
        wait_for(lambda: "rank 0 waits in all" in report(tmp_path / "json")["summary"], "the hang")
        wait_for(lambda: report(tmp_path / "json")["cause"], "the waits to be old enough")
    for form in ("unfinished", "json", "pickle"):
        found = report(tmp_path / form)
        assert verdict(found) == ("absent", [2])
    assert found["ranks"][2]["site"] == job.line_of("last call")
    assert found["ranks"][1]["site"] == job.line_of("receiver")
    assert pickle.loads((tmp_path / "pickle/trace_2").read_bytes())["entries"][0]["record_id"] > 0

    text = hang_exporter("report", tmp_path / "pickle")
    assert text.stdout.startswith("HANG (absent) in pickle: Rank 2 has not arrived, and last")
    assert f"step from {job.line_of('last call')}" in text.stdout and text.stderr == ""
    page = hang_exporter("report", tmp_path / "pickle", "--html").stdout
    assert job.line_of("last call") in page and "not waiting" in page

    (saved := tmp_path / "saved.json").write_text(json.dumps(found))
    shutil.rmtree(tmp_path / "pickle")
    assert json.loads(json.dumps(encode(incident_files.load(str(saved))))) == found
    assert report(saved) == found

"""`report` on files that real watchers wrote, today and in the first version of the format."""

import json
import re
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from exporter.cli import main
from exporter.identity import WATCHER_KEY
from exporter.model import codec
from exporter.readers import incident_files
from tests.support.job import SCENARIOS, Job
from tests.support.waiting import free_port

VERSION_1 = Path(__file__).parents[1] / "data" / "format-v1"


def test_three_nodes_dumps_name_the_rank_and_the_line(tmp_path, capsys):
    script = SCENARIOS / "hangs" / "lost_lock.py"
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    with ExitStack() as stack:
        nodes = []
        for rank in "012":  # each with a watcher of its own, as on a node of its own
            env = world | {"RANK": rank, WATCHER_KEY: uuid.uuid4().hex[:16]}
            nodes.append(stack.enter_context(Job(tmp_path / rank, script, 1, "python", env)))

        def verdict():
            main(["report", str(tmp_path)])
            text = capsys.readouterr().out
            return text.startswith("HANG") and "no file holds" not in text and text

        text = nodes[1].until(verdict, "a verdict from all three nodes' files")
        assert [node.incidents() for node in nodes] == [[], [], []]
    assert text.startswith("HANG (absent)") and ": Rank 1 on " in text.splitlines()[0]
    assert f"Stack of rank 1:\n  #0 <module> from {nodes[1].line_of('culprit')}" in text


def _holds(new, old):
    """Whether every value of `old` is in `new`, which may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and _holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return new == old


@pytest.mark.parametrize("path", sorted(VERSION_1.iterdir()), ids=lambda path: path.name)
def test_a_file_of_version_1_opens_whole(path):
    assert _holds(codec.encode(incident_files.load(path)), json.loads(path.read_text()))


def test_files_of_version_1_give_their_reports(capsys):
    assert main(["report", str(VERSION_1 / "incident-loader.json")]) == 0
    text = capsys.readouterr().out
    assert text.startswith("HANG (absent)") and "of a DataLoader worker" in text
    assert main(["report", str(VERSION_1 / "incident-loader.json"), "--html"]) == 0
    stacks = capsys.readouterr().out.partition('id="stacks"')[2]
    marked = re.findall(r'marked".*?<span>/srv/job/(.*?)<', stacks)
    assert marked == ["loader_worker_stuck.py:18", "job.py:26"]  # the culprit's, and the waiters'
    assert main(["report", str(VERSION_1 / "dump-node.json"), "--html"]) == 0
    assert "no file holds ranks 1-2" in capsys.readouterr().out
    assert main(["report", str(VERSION_1 / "failure-exception.json")]) == 0
    assert capsys.readouterr().out.startswith("FAILURE in demo: Rank 1 on node-a failed first")

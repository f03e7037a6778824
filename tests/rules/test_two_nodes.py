"""One job on two nodes, a watcher each. Neither watcher can see the answer; the rules can."""

import pytest

from tests.support.monitoring import Monitoring
from tests.support.network import TwoNodes
from tests.support.privileges import needs_root

pytestmark = needs_root

HANGS = """
    import os
    import threading

    from job import RANK, Job

    job = Job()
    job.train()
    if RANK == int(os.environ["CULPRIT"]):
        threading.Event().wait()  # culprit
    job.train()
"""

TRAINS_ON = """
    from job import Job

    Job().train(10**6)
"""

SAVES_SLOWLY = """
    import os
    import tempfile
    import time

    from job import RANK, Job

    job = Job()
    job.train()
    if RANK == 1:
        with tempfile.TemporaryFile(buffering=0) as checkpoint:
            while not os.path.exists("go"):
                checkpoint.write(bytes(1 << 18))
                time.sleep(0.25)
    job.train()
    job.finish()
"""


@pytest.fixture
def nodes():
    with TwoNodes() as made:
        yield made


@pytest.fixture
def monitoring(tmp_path, nodes):
    with Monitoring(tmp_path, *nodes.targets) as servers:
        yield servers


def the_only_page(monitoring, job):
    said = monitoring.page(job)["annotations"]
    assert monitoring.pages_in_all() == 1
    return said


@pytest.mark.parametrize(("culprit", "node", "ranks_a_node"), [(0, 0, 1), (3, 1, 2)])
def test_a_culprit_on_either_node(tmp_path, nodes, monitoring, culprit, node, ranks_a_node):
    jobs = nodes.start(tmp_path, HANGS, {"CULPRIT": str(culprit)}, ranks_a_node)
    said, guilty = the_only_page(monitoring, jobs[0]), jobs[node]
    assert (said["cause"], said["culprits"]) == ("absent", str(culprit))
    assert (said["hosts"], said["site"]) == (guilty.folder.name, guilty.line_of("culprit"))
    assert not jobs[1 - node].incidents()


def test_a_node_that_dies_with_its_watcher(tmp_path, nodes, monitoring):
    survivor, lost = nodes.start(tmp_path, TRAINS_ON)
    monitoring.until('hang:state:ranks{state="running"} == 2 and on (run) hang:job:step')
    nodes.cut(1, "metrics", "ranks")
    lost.__exit__(None)
    said = the_only_page(monitoring, survivor)
    assert (said["cause"], said["culprits"], said["hosts"]) == ("absent", "1", "node-b")
    assert said["summary"].startswith("Rank 1 on node-b is silent; 1 rank waits in all_reduce")


def test_a_cut_link_between_the_ranks_blames_nobody(tmp_path, nodes, monitoring):
    jobs = nodes.start(tmp_path, TRAINS_ON)
    monitoring.until('hang:state:ranks{state="running"} == 2 and on (run) hang:job:step')
    nodes.cut(1, "ranks")
    said = the_only_page(monitoring, jobs[0])
    assert (said["cause"], said["culprits"], said["hosts"]) == (
        "transport",
        "none",
        "node-a, node-b",
    )
    assert not jobs[0].incidents() + jobs[1].incidents()


def test_a_long_checkpoint_ends_nothing_and_a_prometheus_restart_pages_nobody(
    tmp_path, nodes, monitoring
):
    env = {"HANG_EXPORTER_ON_HANG": "terminate", "HANG_EXPORTER_TERMINATE_AFTER": "1"}
    jobs = nodes.start(tmp_path, SAVES_SLOWLY, env | {"HANG_EXPORTER_BUSY_LIMIT": "10m"})
    monitoring.until("hang:job:stalled_seconds > 12 and on (run) hang:job:step")
    (warning,) = monitoring.prometheus.alerts()
    assert warning["annotations"]["summary"].startswith("Rank 1 on node-b is busy at train.py:")
    assert "Their collective times out in 29m" in warning["annotations"]["summary"]
    monitoring.prometheus.stop()
    monitoring.prometheus.start()
    monitoring.prometheus.wait_until_connected()
    monitoring.evaluates_for(6)
    monitoring.until('hang:rank:awaited{state="busy"}')
    jobs[1].release()
    assert [job.wait() for job in jobs] == [0, 0]
    assert not jobs[0].incidents() + jobs[1].incidents()
    assert not monitoring.pager.pages()
    assert "TrainingHung" not in monitoring.prometheus.ever_fired()

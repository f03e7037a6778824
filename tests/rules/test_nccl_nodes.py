"""One NCCL job on two nodes, through the rules. Neither watcher can see the answer."""

import pytest

from tests.rules.test_two_nodes import monitoring, nodes, the_only_page  # noqa: F401
from tests.support import nccl
from tests.support.privileges import needs_root

pytestmark = [needs_root, pytest.mark.usefixtures("needs_nccl")]
HANGS = """
    from on_gpu import *
    join()
    train(communication("sync"))
    if is_last:
        {fault}
    train(lambda: dist.all_reduce(x))  {issued}
"""
FAULTS = {
    "asleep": {"fault": "time.sleep(600)  # culprit", "issued": ""},
    "lost": {"fault": "standin.standin_lose_next()", "issued": "# culprit"},
}


def start(tmp_path, two_nodes, script):
    env = nccl.environment(tmp_path) | {"NCCL_SOCKET_IFNAME": "ranks"}
    return two_nodes.start(tmp_path, script, env | {"HANG_EXPORTER_BUSY_LIMIT": "10m"})


@pytest.mark.parametrize("fault", FAULTS)
def test_the_page_names_the_rank_and_its_line(tmp_path, nodes, monitoring, fault):  # noqa: F811
    if fault == "lost" and nccl.ON_HARDWARE:
        pytest.skip("only the stand-in has this fault")
    jobs = start(tmp_path, nodes, HANGS.format(**FAULTS[fault]))
    said = the_only_page(monitoring, jobs[0])
    assert (said["cause"], said["culprits"], said["hosts"]) == ("absent", "1", "node-b")
    assert said["site"] == jobs[1].line_of("culprit")


def test_a_working_gpu_on_the_other_node_pages_nobody(tmp_path, nodes, monitoring):  # noqa: F811
    jobs = start(tmp_path, nodes, HANGS.format(fault="working_kernel(600)", issued=""))
    monitoring.until("min(pytorch_rank_stalled_seconds and pytorch_step >= 10) > 15")
    assert monitoring.prometheus.query('pytorch_rank_state{rank="1", state="busy"}')
    assert not jobs[0].incidents() + jobs[1].incidents()
    assert "TrainingHung" not in monitoring.prometheus.ever_fired()

"""Processes that have a rank's variables and have not imported torch. Most are no ranks."""

from tests.support.job import PATIENT, QUICK, Job
from tests.support.waiting import wait_for

LONE_RANK = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "1"}


def test_one_that_is_alone_on_its_node_is_exported_with_its_line_and_not_accused(tmp_path):
    script = """
        import subprocess, sys, gate
        assert not [name for name in sys.modules if name.startswith("exporter")]
        child = subprocess.Popen([sys.executable, "-c", "import gate; gate.wait()"])
        gate.wait()
        child.wait()
    """
    env = LONE_RANK | {"HANG_EXPORTER_STARTUP_LIMIT": "2", "HANG_EXPORTER_RUN": tmp_path.name}
    with Job(tmp_path, script, 1, "python", env) as job:
        job.until(lambda: job.by_rank("pytorch_rank_quiet_seconds").get(1, 0) > 4, "its limit")
        (world,) = job.command_json("status")["jobs"]
        (rank,) = world["ranks"]
        assert (rank["pid"], rank["site"]) == (job.process.pid, job.line_of("gate"))
        job.release()
        assert job.wait() == 0
        assert not job.incidents()
        wait_for(lambda: not job.processes(), "the watcher to end")


def test_a_script_that_installs_us_before_torch_is_named(tmp_path):
    script = """
        import os, threading, exporter
        exporter.install(startup_limit=4)
        if os.environ["RANK"] == "1":
            threading.Event().wait()  # culprit
        import torch.distributed as dist
        dist.init_process_group("gloo")
    """
    with Job(tmp_path, script, 2, "plain", wrapped=False) as job:
        incident = job.incident()
        assert (incident["cause"], incident["culprits"]) == ("absent", [1])
        assert incident["ranks"][1]["site"] == job.line_of("culprit")
        assert "not yet watched" not in job.output()


def test_a_wrapper_never_takes_the_place_of_its_rank_even_when_that_has_ended(tmp_path):
    script = """
        import os, subprocess, sys, gate
        if sys.argv[1:] == ["rank"]:
            import exporter
            exporter.install()
            exporter.step(os.getpid())
            gate.wait(os.environ["RANK"])
        else:
            gate.wait()
            subprocess.run([sys.executable, __file__, "rank"])
            gate.wait("end")
    """
    with Job(tmp_path, script, 2, "plain", PATIENT | {"HANG_EXPORTER_STARTUP_LIMIT": "1"}) as job:
        job.sees({0: 0, 1: 0}, "pytorch_step")
        job.release()
        job.sees({0: 1, 1: 1}, "pytorch_steps_total")
        assert job.by_rank("pytorch_step") == job.pids()
        job.release("1")
        job.until(lambda: job.samples("pytorch_rank_state", state="finished"), "its end")
        assert job.by_rank("pytorch_step") == job.pids()
        job.release("0")
        wait_for(lambda: not job.watchers(), "the watcher to end before the wrappers do")
        job.release("end")
        assert job.wait() == 0
        assert not job.incidents()


def test_a_short_tool_starts_no_watcher_and_a_launcher_is_no_candidate(tmp_path):
    script = """
        import sys
        print("candidate", hasattr(sys, "_hang_exporter_before_torch"))
    """
    for name, expected in (("tool.py", True), ("torchrun", False)):
        job = Job(tmp_path / f"in-{name}", script, 1, "python", QUICK | LONE_RANK)
        job.command[-1] = str(job.script.rename(job.folder / name))
        with job:
            assert job.wait() == 0
            assert not job.processes()
            assert job.output() == f"candidate {expected}\n"

"""Real jobs, a real Prometheus and a real Alertmanager: who is paged, and when nobody is."""

import json
import signal
import socket
import subprocess

import pytest

from tests.support.job import SCENARIOS, Job
from tests.support.monitoring import Monitoring
from tests.support.servers import Alertmanager, fetch, program
from tests.support.waiting import wait_for

either_watcher = pytest.mark.parametrize("in_process", ["0", "1"], ids=["process", "thread"])

PAUSES_ONCE = """
    import gate
    from job import RANK, Job

    job = Job()
    job.train()
    if RANK == 1:
        gate.wait("go")
    job.train(200)
    job.finish()
"""

TRAINS_ON = """
    import os

    import torch
    from job import Job

    job, done = Job(), torch.zeros(1)
    while not done:
        job.train(10)
        torch.distributed.all_reduce(done.fill_(os.path.exists("go")))
    job.finish()
"""

HUGGING_FACE = """
    import os
    import queue

    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    batches = 0


    def collate(examples):
        global batches
        batches += 1
        if batches == 12 and os.environ["RANK"] == "1":
            queue.Queue().get()  # culprit
        tokens = torch.stack(examples)
        return {"input_ids": tokens, "labels": tokens}


    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    arguments = TrainingArguments(
        "out", max_steps=100, use_cpu=True, ddp_backend="gloo", save_strategy="no", report_to=[]
    )
    data = list(torch.randint(64, (4096, 16)))
    Trainer(GPT2LMHeadModel(config), arguments, collate, data).train()
"""

RESUMES = """
    import os
    import threading

    import torch
    from job import RANK, Job

    import exporter

    job, first = Job(), 1
    if resumed := os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt")
        job.module.load_state_dict(saved["model"])
        first = saved["step"] + 1
    for step in range(first, 301):
        job.step()
        exporter.step(step)
        if step == 50 and RANK == 0:
            torch.save({"model": job.module.state_dict(), "step": step}, "checkpoint.pt")
        if step == 250 and RANK == 1 and not resumed:
            threading.Event().wait()  # culprit
    job.finish()
    print(f"rank {RANK} ran steps {first} to {step}")
"""


@either_watcher
def test_a_lost_lock_is_one_page_with_the_rank_and_the_line(tmp_path, in_process):
    env = {"HANG_EXPORTER_IN_PROCESS": in_process, "SLURM_JOB_ID": "4711"}
    job = Job(tmp_path, SCENARIOS / "hangs" / "lost_lock.py", env=env)
    with Monitoring(tmp_path, job.port) as monitoring, job:
        page = monitoring.page(job)
        assert len(job.watchers()) == (in_process == "0")
        assert monitoring.pages_in_all() == 1
        assert len(monitoring.pager.notifications()) == 1
        (message,) = monitoring.pager.messages()

    said, line, host = page["annotations"], job.line_of("culprit"), socket.gethostname()
    assert (page["labels"]["severity"], page["labels"]["slurm_job_id"]) == ("critical", "4711")
    assert said["summary"].startswith(f"Rank 1 on {host} is idle at {line.rpartition('/')[2]}")
    assert "; 2 ranks wait in all_reduce #" in said["summary"]
    assert message["title"] == "TrainingHung in slurm-4711"
    assert message["text"].splitlines() == [
        said["summary"],
        "Cause: absent",
        "Blame: unknown",
        "Evidence: Nothing points to the code or to the machine.",
        "Culprit ranks: 1",
        f"Hosts: {host}",
        f"Line: {line}",
        f"Stack dump: trace {said['trace_id']}",
        "Slurm job: 4711",
        "Runbook: rules/runbooks/TrainingHung.md",
    ]


@either_watcher
def test_a_hang_that_ends_is_resolved_and_the_finish_adds_nothing(tmp_path, in_process):
    job = Job(tmp_path, PAUSES_ONCE, 2, env={"HANG_EXPORTER_IN_PROCESS": in_process})
    with Monitoring(tmp_path, job.port, version=3) as monitoring, job:
        page = monitoring.page(job)
        job.release()
        job.until(lambda: not monitoring.prometheus.alerts("TrainingHung"), "the alert to end")
        resolution = monitoring.resolution()
        assert job.wait() == 0
        assert monitoring.pages_in_all() == 1
    assert resolution["fingerprint"] == page["fingerprint"]
    assert resolution["annotations"]["culprits"] == "1"
    assert len(monitoring.pager.notifications()) == 2


@either_watcher
@pytest.mark.parametrize("ending", ["finish", "SIGINT", "SIGTERM"])
def test_a_job_that_finishes_or_is_cancelled_sends_nothing(tmp_path, in_process, ending):
    job = Job(tmp_path, TRAINS_ON, 2, env={"HANG_EXPORTER_IN_PROCESS": in_process})
    with Monitoring(tmp_path, job.port) as monitoring, job:
        monitoring.until('hang:state:ranks{state="running"} == 2 and on (run) hang:job:step')
        if ending == "finish":
            job.release()
        else:
            job.interrupt(signal.Signals[ending])
        assert (job.wait() == 0) == (ending == "finish")
        assert monitoring.never_paged()


def test_an_unmodified_hugging_face_trainer_pages_with_the_line_in_its_collator(tmp_path):
    job = Job(tmp_path, HUGGING_FACE, 2, env={"HF_HUB_OFFLINE": "1"})
    with Monitoring(tmp_path, job.port) as monitoring, job:
        said = monitoring.page(job)["annotations"]
        assert monitoring.pages_in_all() == 1
    assert (said["cause"], said["culprits"], said["site"]) == (
        "absent",
        "1",
        job.line_of("culprit"),
    )


def test_terminate_restarts_the_job_from_its_checkpoint_and_resolves_the_page(tmp_path):
    env = {"HANG_EXPORTER_ON_HANG": "terminate", "HANG_EXPORTER_TERMINATE_AFTER": "8"}
    # In a store that outlives a restart, a Gloo rank can read its peer's old address and fail.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    flags = ["--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=resumes"]
    flags += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = Job(tmp_path, RESUMES, 2, env=env, launcher_args=flags)
    with Monitoring(tmp_path, job.port) as monitoring, job:
        assert monitoring.page(job)["annotations"]["site"] == job.line_of("culprit")
        assert job.wait() == 0
        monitoring.resolution()
        assert monitoring.pages_in_all() == 1
        assert "TrainingStepWentBack" in monitoring.prometheus.ever_fired()
        monitoring.until('max_over_time(pytorch_step_backs_total{rank="0", attempt="1"}[1h]) == 1')
        wait_for(lambda: not job.watchers(), "the watcher to exit")
    assert "rank 1 ran steps 51 to 300" in job.output()
    (incident,) = job.incidents()
    assert (incident["attempt"], incident["culprits"]) == (0, [1])


def test_a_page_inhibits_the_warnings_and_the_log_page_of_its_own_run_only(tmp_path):
    alerts = {
        ("TrainingHung", "critical", "hung", "29500"): ("pager", "active"),
        ("TrainingHung", "critical", "hung", "log"): ("pager", "suppressed"),
        ("TrainingSlowedDown", "warning", "hung", "29500"): ("warnings", "suppressed"),
        ("TrainingHung", "critical", "logged", "log"): ("pager", "active"),
        ("TrainingSlowedDown", "warning", "slow", "29500"): ("warnings", "active"),
    }
    names = ("alertname", "severity", "run", "world")
    with Alertmanager(tmp_path) as pager:
        add = [program("amtool"), f"--alertmanager.url={pager.url}", "alert", "add"]
        for values in alerts:
            subprocess.run([*add, *map("=".join, zip(names, values, strict=True))], check=True)

        def routed():
            return {
                tuple(map(each["labels"].get, names)): (
                    each["receivers"][0]["name"],
                    each["status"]["state"],
                )
                for each in json.loads(fetch(f"{pager.url}/api/v2/alerts"))
            }

        wait_for(lambda: routed() == alerts, routed)

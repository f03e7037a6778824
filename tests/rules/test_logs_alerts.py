"""A job that is known only by its log, through `hang-exporter logs`, the rules and the pager."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from exporter.cli import main
from tests.support.job import Job
from tests.support.servers import Alertmanager, Prometheus, fetch
from tests.support.training_logs import megatron
from tests.support.waiting import free_port, wait_for


@contextmanager
def following(folder, run, *flags):
    """Yields the log's path and the port of /metrics."""
    log, output = folder / f"{run}.log", folder / f"{run}.output"
    command = [sys.executable, "-m", "exporter", "logs", log, "--run", run, "--dir", folder]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), *flags]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "HANG_EXPORTER_"))}
    with open(output, "w") as file:
        watcher = subprocess.Popen(command, env=environ, stdout=file, stderr=file)
    try:
        port = wait_for(lambda: re.search(r"port (\d+)\n", output.read_text()), output.read_text)
        wait_for(lambda: "No such file" in output.read_text(), output.read_text)
        yield log, int(port[1])
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(60) == 0
    finally:
        watcher.kill()


def append(log, *steps):
    with open(log, "a") as file:
        file.writelines(megatron(step) for step in steps)


def metric(port, name):
    found = re.search(rf"^{name}\{{.*\}} (\S+)$", fetch(f"http://127.0.0.1:{port}/metrics"), re.M)
    return found and float(found[1])


def test_steps_are_exported_and_the_idle_limit_is_ten_minutes(tmp_path):
    with following(tmp_path, "job") as (log, port):
        append(log, 10, 20, 30, 20)
        wait_for(lambda: metric(port, "pytorch_step") == 20, "the step")
        assert metric(port, "pytorch_steps_total") == 30
        assert metric(port, "pytorch_step_backs_total") == 1
        assert metric(port, "pytorch_rank_idle_limit_seconds") == 600


def test_a_log_that_stops_pages_and_one_that_reaches_its_total_does_not(tmp_path, capsys):
    with (
        following(tmp_path, "stops", "--idle-limit", "6") as (stops, stops_port),
        following(tmp_path, "ends", "--idle-limit", "6") as (ends, ends_port),
        Alertmanager(tmp_path) as pager,
        Prometheus(tmp_path, [stops_port, ends_port], pager) as prometheus,
    ):
        prometheus.wait_until_connected()
        wait_for(lambda: len(prometheus.query("pytorch_step")) == 2, "both jobs to be scraped")
        append(ends, 10, 20, 30, 40, 5000)
        append(stops, 10, 20, 30)
        (page,) = wait_for(pager.pages, "a page")
        assert (page["labels"]["alertname"], page["labels"]["run"]) == ("TrainingHung", "stops")
        assert page["annotations"]["cause"] == "stalled"

        resumed = itertools.count(20)

        def alerts_as_it_goes_on():
            append(stops, next(resumed))
            return {alert["labels"]["alertname"] for alert in prometheus.alerts()}

        wait_for(lambda: "TrainingHung" not in alerts_as_it_goes_on(), "the page to end", 90)
        wait_for(lambda: "TrainingStepWentBack" in alerts_as_it_goes_on(), "the step back", 90)
        assert prometheus.query('pytorch_step{run="ends"}')[0][1] == 5000
        assert prometheus.query('count_over_time(ALERTS{run="ends",severity="critical"}[1h])') == []
        assert len(pager.pages()) == 1 and prometheus.rule_errors() == []

    (path,) = tmp_path.rglob("incident-*.json")
    incident = json.loads(path.read_text())
    assert (incident["run"], incident["cause"]) == ("stops", "stalled") and incident["resolved_at"]
    assert main(["report", str(tmp_path)]) == 0
    assert "step 30 of 5000" in capsys.readouterr().out


def test_run_takes_a_log_with_dlrovers_flags(tmp_path):
    script = """
        import time
        with open("train.log", "w") as log:
            log.write("[rank0]:10:00 upd 900 of 999\\n[rank1]:10:00 upd 7 of 999\\n")
            log.write("[rank1]:10:01 upd 8 of 999\\n")
        time.sleep(600)
    """
    flags = ["--training_log_file", "train.log", "--step_rank", "1"]
    flags += ["--step_pattern", r"(\S+) upd (\d+) of (\d+)"]
    with Job(tmp_path, script, launcher="python", run_args=flags) as job:
        assert "step 8 of 999" in job.incident()["summary"]
        assert job.by_rank("pytorch_step") == {0: 8}

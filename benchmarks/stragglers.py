"""`python -m benchmarks.stragglers`: is a slow rank named and explained, and a healthy job spared?

Each job is made from the seed and its number, and is judged by what it prints on stderr.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from exporter.ranges import parse_ranks
from tests.support import nccl
from tests.support.job import PYTHON, ROOT
from tests.support.waiting import free_port

DEADLINE = 120.0  # from the fault's onset, and also how long a healthy job runs
FAULTS = ("loader", "gc", "function", "gpu")
KINDS = {"loader": "data", "gc": "gc", "gpu": "gpu"}
JOB = Path(__file__).with_name("straggler_job.py")
(SLOW_LINE,) = [
    f"{JOB.name}:{number}"
    for number, line in enumerate(JOB.read_text().splitlines(), 1)
    if line.endswith("# the slow line")
]
WARNING = re.compile(
    r"STRAGGLER in \S+: ranks? (?P<ranks>[-\d, ]+) on .* costs (?P<cost>\d+)% .*"
    r" \((?P<kind>\w+)\)\.(?: Rank .* at (?P<line>\S+) in)?"
)


def make_plan(seed, number, is_slow):
    name = f"{'slow' if is_slow else 'healthy'}-{seed}-{number}"
    chance = random.Random(name)
    fault = FAULTS[number % len(FAULTS)] if is_slow else None
    layout = chance.choice(["data", "data", "tensor", "pipeline"])
    ranks = chance.randint(2, 4) if layout == "data" else 4
    moves = fault == "gc" and layout == "data" and chance.random() < 0.6
    # Only a pipeline's first stage loads data.
    stride = 2 if (fault, layout) == ("loader", "pipeline") else 1
    return {
        "seed": name,
        "backend": "nccl" if fault == "gpu" or chance.random() < 0.3 else "gloo",
        "layout": layout,
        "ranks": ranks,
        "step_seconds": chance.uniform(0.25, 0.6),
        "unevenness": chance.uniform(0, 0.1) if is_slow else chance.uniform(0.05, 0.5),
        "evaluate_every": chance.randint(25, 80),
        "all_evaluate": chance.random() < 0.4,
        "calls_eval": chance.random() < 0.5,
        "save_every": chance.randint(20, 80),
        "pause_steps": chance.uniform(2, 10),
        "fault": fault,
        "slowdown": 0.1 * 10 ** chance.random(),  # as many under 32% as above
        "culprit": chance.randrange(0, ranks, stride),
        "moves": moves,
        "every": chance.randint(2, 5) if fault != "gpu" and chance.random() < 0.4 else 1,
        "onset": chance.randint(1, 40),
    }


class Launcher:
    """Starts jobs from one process for each backend."""

    def __init__(self, folder, stack):
        self.folder, self._lock, self._servers = folder, threading.Lock(), {}
        env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "STANDIN_SPIN": "0"}
        for backend, more in (("gloo", {}), ("nccl", nccl.environment(folder))):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            server = subprocess.Popen([PYTHON, JOB], env=env | more, **pipes)
            self._servers[backend] = stack.enter_context(server)

    @contextlib.contextmanager
    def job(self, plan):
        """Gives the job's log."""
        (folder := self.folder / plan["seed"]).mkdir()
        (log := folder / "output.log").touch()
        with self._lock:
            env = {
                "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder),
                "OTEL_EXPORTER_PROMETHEUS_PORT": str(free_port()),
                "HANG_EXPORTER_RUN": plan["seed"], "HANG_EXPORTER_DIR": str(folder),
            }  # fmt: skip
            server = self._servers[plan["backend"]]
            print(json.dumps(plan | {"env": env, "log": str(log)}), file=server.stdin, flush=True)
            ranks = [os.pidfd_open(pid) for pid in json.loads(server.stdout.readline())]
            time.sleep(1)  # so that the jobs do not all start, or profile, at one moment
        try:
            yield log
        finally:
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(rank, signal.SIGKILL)
                os.close(rank)


def run(launcher, plan):
    """Until the first warning, or the deadline."""
    onset = plan["onset"] if plan["fault"] else 1
    with launcher.job(plan) as log:
        started = time.monotonic()
        while True:
            time.sleep(0.5)
            text, now = log.read_text(), time.monotonic()
            began = re.search(rf"^step {onset} (\S+)\n", text, re.M)
            if "Traceback" in text or (not began and now - started > DEADLINE):
                raise RuntimeError(f"the job did not run: see {log}")
            seconds = now - float(began[1]) if began else 0.0
            if (warning := WARNING.search(text)) or seconds > DEADLINE:
                break
    result = plan | {"seconds": round(seconds, 1), "warning": warning and warning.groupdict()}
    if plan["fault"]:
        named = parse_ranks(warning["ranks"]) if warning and 0 < seconds <= DEADLINE else ()
        result["named"] = len(named) > 1 if plan["moves"] else named == (plan["culprit"],)
        if plan["fault"] == "function":
            result["explained"] = result["named"] and warning["line"] == SLOW_LINE
        else:
            result["explained"] = result["named"] and warning["kind"] == KINDS[plan["fault"]]
    print(json.dumps(result), flush=True)
    return result


def summarise(results):
    slow = [each for each in results if each["fault"]]
    for fault in (*FAULTS, "all"):
        if own := [each for each in slow if fault in (each["fault"], "all")]:
            named, explained = (sum(each[key] for each in own) for key in ("named", "explained"))
            times = [each["seconds"] for each in own if each["named"]] or [float("nan")]
            print(
                f"{fault}: of {len(own)}, {named} named and {explained} explained, after"
                f" {statistics.median(times):.0f} s (median) and {max(times):.0f} s at most"
            )
    errors = [
        abs(int(each["warning"]["cost"]) - 100 * each["slowdown"] / (1 + each["slowdown"]))
        for each in slow
        if each["named"]
    ]
    if errors:
        print(f"cost: off by {statistics.median(errors):.1f} points (median), {max(errors):.1f}")
    healthy = [each for each in results if not each["fault"]]
    print(f"healthy: {sum(bool(each['warning']) for each in healthy)} warnings in {len(healthy)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", type=int, default=60, help="jobs with a straggler")
    parser.add_argument("--healthy", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=13, help="jobs that run side by side")
    options = parser.parse_args()
    plans = [make_plan(options.seed, number, False) for number in range(options.healthy)]
    plans += [make_plan(options.seed, number, True) for number in range(options.slow)]
    folder = Path(tempfile.mkdtemp(prefix="stragglers-"))
    print(f"logs and profiles are in {folder}")
    with contextlib.ExitStack() as stack:
        launcher = Launcher(folder, stack)
        with ThreadPoolExecutor(options.at_once) as pool:
            summarise(list(pool.map(lambda plan: run(launcher, plan), plans)))


if __name__ == "__main__":
    main()

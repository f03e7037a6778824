"""Injects seeded random faults into real jobs, and pauses into healthy ones.

    python -m benchmarks.faults --hangs 110 --healthy 30 [--load]

Ranks are forked from this process, which has imported torch already, so that a run takes minutes
and not hours. Each installs the exporter after the fork.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch._dynamo  # DDP imports it, which takes seconds in every rank

import exporter
from benchmarks import fault_job
from tests.support.waiting import free_port

IDLE = ("sleep", "queue", "socket", "poll", "child", "gil", "loader")
CAUSES = dict.fromkeys((*IDLE, "stop", "kill", "spin"), "absent")
CAUSES |= {"barrier": "mismatch", "all_gather": "mismatch", "recv": "cycle"}
PAUSES = ("checkpoint", "evaluation", "compile")
LAYOUTS = ((3, 1), (4, 1), (4, 2), (6, 2), (6, 3))  # ranks, and how many of them make a row
SETTLE = 3  # after a verdict, to catch one that changes or repeats


def make_plan(choose, kind, options):
    size, across = choose.choice(LAYOUTS)
    healthy = kind in PAUSES
    return {
        "kind": kind,
        "healthy": healthy,
        "size": size,
        "across": across,
        "rank": choose.randrange(size),
        "step": 0 if kind == "compile" else choose.randrange(5, 50),
        "pause": options.idle_limit * choose.uniform(2, 3),
        "folder": tempfile.mkdtemp(prefix=f"fault-{kind}-"),
    }


def start(plan, options):
    """The job's processes share a process group, by which they are ended."""
    port, pids = free_port(), []
    for rank in range(plan["size"]):
        if (pid := os.fork()) == 0:
            os.setpgid(0, pids[0] if pids else 0)
            log = os.open(Path(plan["folder"], "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 2)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan["size"]), MASTER_PORT=str(port))
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            busy_limit = (2 if plan["kind"] == "spin" else 20) * options.idle_limit
            try:
                exporter.install(
                    dir=plan["folder"],
                    idle_limit=options.idle_limit,
                    busy_limit=busy_limit,
                    prometheus_port=0,
                )
                fault_job.train(plan, rank)
                os._exit(0)
            except BaseException as error:
                print(repr(error), file=sys.stderr)
                os._exit(1)
        os.setpgid(pid, pids[0] if pids else pid)
        pids.append(pid)
    return {**plan, "pids": pids, "codes": [], "began": time.time(), "first": None}


def incidents(job):
    return [json.loads(path.read_text()) for path in Path(job["folder"]).rglob("incident-*.json")]


def is_over(job, options):
    if job["healthy"]:
        for pid in job["pids"][len(job["codes"]) :]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                break
            job["codes"].append(status)
    if job["first"] is None and (found := incidents(job)):
        job["first"] = found[0]
    settled = job["first"] and time.time() > job["first"]["detected_at"] + SETTLE
    overdue = time.time() > job["began"] + 60 + 6 * options.idle_limit
    return settled or overdue or len(job["codes"]) == job["size"]


def end(job):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job["pids"][0], signal.SIGKILL)
    for pid in job["pids"][len(job["codes"]) :]:
        os.waitpid(pid, 0)


def judge(job):
    """What is wrong, whether an innocent rank was named, and the seconds to detect."""
    found = incidents(job)
    if job["healthy"]:
        problem = "false alarm" if found else "" if job["codes"] == [0] * job["size"] else "failed"
        return problem, bool(found), None
    if len(found) != 1:
        return f"{len(found)} incidents", False, None
    lines = Path(fault_job.__file__).read_text().splitlines()
    sites = {
        f"{fault_job.__file__}:{number}"
        for number, line in enumerate(lines, 1)
        if line.endswith(f"# {job['kind']}")
    }
    versions = (job["first"], found[0])
    problem = ""
    if any((v["cause"], v["culprits"]) != (CAUSES[job["kind"]], [job["rank"]]) for v in versions):
        problem = f"{found[0]['cause']} {found[0]['culprits']}"
    elif sites and (site := found[0]["ranks"][job["rank"]]["site"]) not in sites:
        problem = f"site {site!r}"
    innocent = any(set(version["culprits"]) - {job["rank"]} for version in versions)
    fault = Path(job["folder"], "fault")
    seconds = found[0]["detected_at"] - float(fault.read_text()) if fault.exists() else None
    return problem, innocent, seconds


def run(plans, options):
    running, results = [], []
    try:
        while plans or running:
            if plans and len(running) < options.at_once:
                running.append(start(plans.pop(), options))
            time.sleep(0.5)
            for job in [job for job in running if is_over(job, options)]:
                results.append((job, *judge(job)))
                running.remove(job)
                end(job)
                if results[-1][1]:
                    print(f"WRONG {job['kind']}: {results[-1][1]} ({job['folder']})", flush=True)
    finally:
        for job in running:
            end(job)
    return results


def report(results):
    hangs = [result for result in results if not result[0]["healthy"]]
    healthy = [result for result in results if result[0]["healthy"]]
    right = sum(not problem for _, problem, _, _ in hangs)
    print(f"hangs with the right cause, culprit and line: {right} of {len(hangs)}")
    print(f"hangs with a wrong rank named: {sum(innocent for _, _, innocent, _ in hangs)}")
    print(
        f"false alarms: {sum(alarm for _, _, alarm, _ in healthy)} of {len(healthy)} healthy runs"
    )
    times = defaultdict(list)
    for job, _, _, seconds in hangs:
        if seconds is not None:
            kind = job["kind"]
            times["idle" if kind in IDLE else "busy" if kind == "spin" else "proof"].append(seconds)
    for kind, seconds in sorted(times.items()):
        median = statistics.median(seconds)
        print(f"{kind}: {len(seconds)} detected, median {median:.1f} s, most {max(seconds):.1f} s")
    return int(any(problem for _, problem, _, _ in results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hangs", type=int, default=110)
    parser.add_argument("--healthy", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--idle-limit", type=float, default=5, help="30 is the product's default")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--load", action="store_true", help="keep every core busy meanwhile")
    options = parser.parse_args()
    torch.set_num_threads(1)
    choose = random.Random(options.seed)
    kinds = [choose.choice(sorted(CAUSES)) for _ in range(options.hangs)]
    kinds += [choose.choice(PAUSES) for _ in range(options.healthy)]
    choose.shuffle(kinds)
    hog = [sys.executable, "-c", "while True: pass"]
    hogs = [subprocess.Popen(hog) for _ in range(os.cpu_count() * options.load)]
    try:
        return report(run([make_plan(choose, kind, options) for kind in kinds], options))
    finally:
        for each in hogs:
            each.kill()


if __name__ == "__main__":
    sys.exit(main())

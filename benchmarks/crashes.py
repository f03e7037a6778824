"""Crashes one rank of real torchrun jobs, and compares our verdict with torchrun's root cause.

    python -m benchmarks.crashes --runs 100 [--old-kernel]

It needs root, to show an OOM kill in a /proc/vmstat of the job's own.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.failing import failing_job

HOW = {
    "exception": ("exception", "ValueError: corrupt shard"),
    "segfault": ("signal", "SIGSEGV"),
    "sigkill": ("signal", "SIGKILL"),
    "oom": ("oom", ""),
}
NO_EXIT_INFO = """
import fcntl
ioctl = fcntl.ioctl
fcntl.ioctl = lambda fd, request, *rest: ioctl(fd, request * (request != 0xC040FF0B), *rest)
"""
ROOT_CAUSE = re.compile(r"Root Cause.*?rank +: (\d+)", re.S)


def make_plan(choose):
    ranks = choose.choice((2, 3, 4))
    return {
        "kind": choose.choice(list(HOW)),
        "backend": choose.choice(("gloo", "nccl")),
        "ranks": ranks,
        "rank": choose.randrange(ranks),
        "step": choose.randrange(5, 40),
        "record": choose.random() < 0.5,
        "cleanup": choose.choice(("none", "finally", "at_exit")),
        "cleanup_seconds": choose.uniform(0, 3),
    }


def run(plan, old_kernel):
    """Whether we name the rank; also its step, how and its line; whether torchrun names it."""
    job = failing_job(folder := Path(tempfile.mkdtemp(prefix="crash-")), **plan)
    if old_kernel:
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(NO_EXIT_INFO)
        job.env["PYTHONPATH"] += f":{folder / 'site'}"
    with job:
        found = job.failures_at_the_end()
    named = whole = [each["culprits"] for each in found] == [[plan["rank"]]]
    if named:
        (rank,) = [each for each in found[0]["ranks"] if each["rank"] == plan["rank"]]
        site = job.line_of(plan["kind"]) if plan["kind"] in ("exception", "segfault") else ""
        told = rank["step"], (rank["end"]["how"], rank["end"]["detail"]), site and rank["site"]
        whole = told == (plan["step"], HOW[plan["kind"]], site)
    if not whole:
        print(f"WRONG {plan}: {[each['summary'] for each in found]} ({folder})", flush=True)
    theirs = ROOT_CAUSE.search(job.output())
    return Counter(runs=1, named=named, whole=whole, theirs=int(theirs[1]) == plan["rank"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--old-kernel", action="store_true", help="as before Linux 6.15")
    options = parser.parse_args()
    choose = random.Random(options.seed)
    plans = [make_plan(choose) for _ in range(options.runs)]
    with ThreadPoolExecutor(options.at_once) as pool:
        results = list(pool.map(lambda plan: run(plan, options.old_kernel), plans))
    print("crash       runs  we name the rank  with step, how and line  torchrun names it")
    for row in (*HOW, "gloo", "nccl", "all"):
        rows = (r for r, p in zip(results, plans, strict=True) if row in ("all", *p.values()))
        runs, named, whole, theirs = map(sum(rows, Counter()).__getitem__, results[0])
        print(f"{row:10} {runs:5} {named:17} {whole:24} {theirs:18}")
    return int(named < 0.99 * runs)


if __name__ == "__main__":
    sys.exit(main())

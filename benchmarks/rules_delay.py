"""How long after a hang is due its page leaves a real Prometheus.

    python -m benchmarks.rules_delay simulated   # many jobs, scraped every 5, 15 and 60 s
    python -m benchmarks.rules_delay real        # real jobs, by each route, at 5 s

A hang is due when the idle limit ends or, for proof, when the watcher would report it.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from exporter.diagnosis.diagnose import PROOF_SECONDS
from exporter.outputs.metrics import samples
from exporter.outputs.prometheus import render
from tests.support.job import SCENARIOS, Job
from tests.support.servers import Collector, Jaeger, Prometheus, Webhook
from tests.support.timelines import Node, collective, spell
from tests.support.waiting import wait_for

IDLE_LIMIT, REFRESH = 30, 0.5
# What rank 1 does while rank 0 waits, and how long after that the hang is due.
KINDS = {
    "idle": ("idle", IDLE_LIMIT),
    "stopped": ("stopped", PROOF_SECONDS),
    "mismatch": (collective("barrier"), PROOF_SECONDS),
    "silent": (None, IDLE_LIMIT),
}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


def first_pages(inbox: Webhook) -> dict[str, float]:
    pages = (post for post in inbox.posts if post["labels"]["alertname"] == "TrainingHung")
    return {post["labels"]["run"]: post["received_at"] for post in reversed(list(pages))}


def show(what: str, delays: list[float]) -> None:
    figures = f"{min(delays):.1f} to {max(delays):.1f} s, median {statistics.median(delays):.1f}"
    print(f"{what}: {figures} ({len(delays)} jobs)", flush=True)


def simulated(interval: float, jobs: int, folder: str) -> None:
    """Prometheus spreads its scrapes over the interval, and we spread the faults."""
    start, watchers, due = time.time() + 10 + 3 * interval, [], {}
    for kind, (doing, wait) in KINDS.items():
        for nodes in (2,) if doing is None else (1, 2):
            for number in range(jobs):
                run, fault = f"{kind} on {nodes} node(s)/{number}", start + interval * number / jobs
                due[run] = fault + wait
                ranks = {0: spell(collective(), fault), 1: spell(doing, fault) if doing else []}
                parts = [Node(ranks)] if nodes == 1 else [Node({n: ranks[n]}) for n in ranks]
                if doing is None:
                    parts[1].end = fault
                watchers += [(run, node) for node in parts]

    class Scrape(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            (run, node), now = watchers[int(self.path[1:])], time.time() // REFRESH * REFRESH
            if not node.reports(now):
                return self.send_error(503)
            ranks = node.snapshot(now, run=run, world="1", world_size=2, host=self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(render(samples(ranks, now)))

        def log_message(self, *_: object) -> None:
            pass

    with (
        _Server(("127.0.0.1", 0), Scrape) as server,
        contextlib.closing(Webhook()) as inbox,
        Prometheus(folder, alertmanager=inbox, interval=interval) as prometheus,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        targets = [
            {"targets": [address], "labels": {"__metrics_path__": f"/{n}", "instance": f"n{n}"}}
            for n in range(len(watchers))
        ]
        prometheus.write_targets(targets)
        wait_for(lambda: len(first_pages(inbox)) == len(due), "the pages", 120 + 12 * interval, 1)
        server.shutdown()
    delays = defaultdict(list)
    for run, left_at in first_pages(inbox).items():
        delays[run.partition("/")[0]].append(left_at - due[run])
    for kind in sorted(delays):
        show(f"every {interval:.0f} s, {kind}", delays[kind])


def real(route: str, jobs: int, folder: str) -> None:
    with contextlib.ExitStack() as servers:
        inbox = servers.enter_context(contextlib.closing(Webhook()))
        prometheus = Prometheus(folder, [], inbox, version=3 if route == "otlp" else 2, interval=5)
        env = prometheus.otlp_env if route == "otlp" else {}
        if route == "collector":
            collector = Collector(folder, servers.enter_context(Jaeger(folder)))
            prometheus.scrape(servers.enter_context(collector).port)
            env = collector.otlp_env
        servers.enter_context(prometheus).wait_until_connected()
        for name, wait in (("lost_lock", 5), ("barrier_on_rank0_only", PROOF_SECONDS)):
            delays = []
            for number in range(jobs):
                run = f"{route}-{name}-{number}"
                script = SCENARIOS / "hangs" / f"{name}.py"
                job = Job(Path(folder, run), script, env=env | {"HANG_EXPORTER_RUN": run})
                if route == "scrape":
                    prometheus.scrape(job.port)
                time.sleep(5 + random.uniform(0, 5))  # for the target, and for another phase
                with job:
                    left_at = job.until(lambda run=run: first_pages(inbox).get(run), "the page")
                delays.append(left_at - float((job.folder / "faults").read_text()) - wait)
            show(f"{route}, {name}", delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=("simulated", "real"))
    parser.add_argument("--jobs", type=int, help="of each kind: 20 simulated, 3 real")
    parser.add_argument("--intervals", type=float, nargs="+", default=[5, 15, 60])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "simulated":
            for interval in options.intervals:
                simulated(interval, options.jobs or 20, folder)
        else:
            for route in ("scrape", "collector", "otlp"):
                real(route, options.jobs or 3, folder)


if __name__ == "__main__":
    main()

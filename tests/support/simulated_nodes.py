"""Simulated watchers as scrape targets, for real servers to scrape in real time."""

import asyncio
import threading
import time

from exporter.outputs.metrics import Sample, samples
from exporter.outputs.prometheus import render
from tests.support.timelines import is_read_by_the_page

COLLECTOR_KEEPS = 120


class Targets:
    """Serves `page(n)` at /n, or an error if that is None. One thread copes with thousands."""

    def __init__(self, count, page):
        class Scrape(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport, self.request = transport, b""

            def data_received(self, data):
                self.request += data
                if self.request.endswith(b"\r\n\r\n"):
                    body, self.request = page(int(self.request.split(b" ", 2)[1][1:])), b""
                    self.transport.write(
                        b"HTTP/1.1 %d -\r\nContent-Type: text/plain; version=0.0.4\r\n"
                        b"Content-Length: %d\r\n\r\n%s"
                        % (503 if body is None else 200, len(body or b""), body or b"")
                    )

        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            self._loop.create_server(Scrape, "127.0.0.1", 0, backlog=4096)
        )
        address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.groups = [
            {"targets": [address], "labels": {"__metrics_path__": f"/{n}", "instance": f"n{n}"}}
            for n in range(count)
        ]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()


def targets_of(jobs, epoch, repeated=()):
    """`jobs` maps runs to their nodes, whose time 0 is at `epoch`. The series of the runs in
    `repeated` are served on after they have ended, as the Collector serves them."""
    watchers = [(run, index, {}) for run, nodes in jobs.items() for index in range(len(nodes))]

    def page(number):
        run, index, kept = watchers[number]
        node, now, points = jobs[run][index], (time.time() - epoch) // 0.5 * 0.5, []
        if node.reports(now):
            size = len({rank for each in jobs[run] for rank in each.ranks})
            ranks = node.snapshot(now, run=run, world="1", world_size=size, host=f"node-{index}")
            points = samples(ranks, epoch + node.clock + now)
            points = [each for each in points if is_read_by_the_page(each.metric)]
        if run in repeated:
            kept |= {(m, tuple(labels.items())): (value, now) for m, labels, value in points}
            points = [
                Sample(metric, dict(labels), value)
                for (metric, labels), (value, at) in kept.items()
                if now - at <= COLLECTOR_KEEPS
            ]
        return render(points) if points else None

    return Targets(len(watchers), page)

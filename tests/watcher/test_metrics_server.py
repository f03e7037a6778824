"""The routes and limits of /metrics."""

import gzip
import http.client
import random
import socket
import time
from contextlib import closing

import pytest

from exporter.model.snapshots import Rank
from exporter.outputs.metrics import samples
from exporter.outputs.prometheus import render
from exporter.watcher.export import metrics_server
from exporter.watcher.export.scrape_intervals import Reader, ScrapeIntervals
from exporter.watcher.faults import Faults

POINTS = list(samples([Rank(rank=0, run="r")], 1.0))


@pytest.fixture
def address():
    listener = metrics_server.listen("127.0.0.1", 0)
    with closing(metrics_server.MetricsServer(listener, lambda: POINTS, Faults())) as server:
        yield "127.0.0.1", server.port


def ask(address, method, path, **headers):
    with closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read()


def send(address, request):
    with socket.create_connection(address, 30) as client, client.makefile("rb") as reply:
        client.sendall(request)
        return reply.read()


def test_routes(address):
    for path in ("/metrics", "/", "/metrics?name[]=x"):
        assert ask(address, "GET", path) == (200, render(POINTS))
    assert ask(address, "GET", "/favicon.ico")[0] == 404
    assert ask(address, "OPTIONS", "/metrics")[0] == 405
    head, _, body = send(address, b"HEAD /metrics HTTP/1.1\r\n\r\n").partition(b"\r\n\r\n")
    assert (head.split()[1], body) == (b"200", b"")


def test_the_client_chooses_compression_and_format(address):
    _, body = ask(address, "GET", "/metrics", **{"Accept-Encoding": "gzip"})
    assert gzip.decompress(body) == render(POINTS)
    _, body = ask(address, "GET", "/metrics", Accept="application/openmetrics-text;version=1.0.0")
    assert body.endswith(b"# EOF\n")


def test_nonsense_is_refused_without_a_word_on_our_stderr(address, capfd):
    assert b" 400 " in send(address, b"GET a b HTTP/1.1\r\n\r\n")
    assert capfd.readouterr().err == ""


def test_a_slow_client_is_dropped_at_the_deadline(address, monkeypatch):
    monkeypatch.setattr(metrics_server, "_DEADLINE", 0.2)
    assert send(address, b"GET /met") == b""


def test_the_oldest_client_makes_way_for_one_too_many(address, monkeypatch):
    monkeypatch.setattr(metrics_server, "_MOST_CLIENTS", 1)
    monkeypatch.setattr(metrics_server, "_DEADLINE", 3600)
    with socket.create_connection(address, 30) as oldest:
        assert ask(address, "GET", "/metrics")[0] == 200
        assert oldest.recv(1) == b""


def test_curl_between_two_scrapes_is_not_taken_for_the_scraper():
    listener = metrics_server.listen("127.0.0.1", 0)
    with closing(metrics_server.MetricsServer(listener, lambda: POINTS, Faults())) as server:
        address, prometheus = (
            ("127.0.0.1", server.port),
            {"X-Prometheus-Scrape-Timeout-Seconds": "9"},
        )
        assert server.intervals.longest(time.monotonic()) is None
        for headers in (prometheus, {}, {}):
            ask(address, "GET", "/metrics", **headers)
            assert server.intervals.longest(time.monotonic()) == 60  # until it comes again
        ask(address, "GET", "/metrics", **prometheus)
        assert server.intervals.longest(time.monotonic()) < 60


@pytest.mark.parametrize("seed", range(20))
def test_other_readers_never_shorten_a_scrapers_interval(seed):
    chance, intervals = random.Random(seed), ScrapeIntervals()
    slow = Reader("10.0.0.1", "Prometheus/3", "10")
    others = [slow._replace(address="10.0.0.2"), Reader("10.0.0.1", "curl/8", "")]
    visits = [(float(at), slow) for at in range(0, 900, 60)]
    visits += [
        (chance.uniform(0, 840), chance.choice(others)) for _ in range(chance.randrange(500))
    ]
    for at, reader in sorted(visits):
        intervals.note(reader, at)
        assert intervals.longest(at) >= 60
    assert intervals.longest(2000) is None

"""The routes and limits of /metrics."""

import gzip
import http.client
import socket
from contextlib import closing

import pytest

from exporter.model.snapshots import Rank
from exporter.outputs.metrics import samples
from exporter.outputs.prometheus import render
from exporter.watcher.export import metrics_server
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

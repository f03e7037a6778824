"""Serving /metrics, and nothing else, in a way that no client can stall."""

import asyncio
import contextlib
import errno
import io
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import make_wsgi_app

from exporter.outputs.metrics import Sample
from exporter.outputs.prometheus import Collector
from exporter.watcher import log, log_file, threads
from exporter.watcher.export.scrape_intervals import Reader, ScrapeIntervals
from exporter.watcher.faults import Faults

PORTS_TRIED = 256
_MAX_REQUEST = 8192
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"
_DEADLINE = 10.0
_MOST_CLIENTS = 128


def listen(host: str, port: int, port_wait: float = 0) -> socket.socket:
    """On `port` if that is free within `port_wait` seconds, or else on the next free one."""
    deadline = time.monotonic() + port_wait
    choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    last = min(port + PORTS_TRIED, 65535)
    while True:
        try:
            return socket.create_server((str(address[0]), port), family=family, backlog=256)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port >= last:
                raise
            if time.monotonic() < deadline:
                time.sleep(0.05)
            else:
                port += 1


class MetricsServer:
    """asyncio holds the clients to the limits, wsgiref speaks HTTP, and prometheus-client answers.

    All on one thread: inside a rank, the CPU time of threads that have ended counts as the job's.
    """

    def __init__(
        self, listener: socket.socket, collect: Callable[[], list[Sample]], faults: Faults
    ) -> None:
        self.listener, self._faults = listener, faults
        self.intervals = ScrapeIntervals()
        self._metrics = make_wsgi_app(Collector(collect))
        self.base_environ = {"SERVER_NAME": "", "SERVER_PORT": ""}  # for wsgiref, as is `get_app`
        self.port: int = listener.getsockname()[1]
        self._clients: dict[asyncio.StreamWriter, None] = {}  # oldest first
        self._stop: Callable[[], object] = listener.close
        log_file.mute_libraries()
        threads.start(asyncio.run, self._serve())

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._stop()

    def get_app(self) -> Callable[..., Iterable[bytes]]:
        return self._route

    async def _serve(self) -> None:
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop = lambda: loop.call_soon_threadsafe(stopped.set)
        loop.set_exception_handler(lambda _, context: log.warning("%s", context["message"]))
        server = await asyncio.start_server(self._client, sock=self.listener, limit=_MAX_REQUEST)
        await stopped.wait()
        server.close()

    async def _client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients[writer] = None
        if len(self._clients) > _MOST_CLIENTS:
            self._drop(next(iter(self._clients)))
        try:
            await asyncio.wait_for(self._answer(reader, writer), _DEADLINE)
        except Exception as error:  # whatever a client does, the next one must be served
            log.debug("dropping a client: %s", type(error).__name__)
        finally:
            self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._clients.pop(writer, None)
        writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            request = await reader.readuntil(b"\r\n\r\n")
            peer = writer.get_extra_info("peername")
            writer.write(_Exchange(request, peer, self).wfile.getvalue())  # type: ignore[arg-type]
        except asyncio.LimitOverrunError:
            writer.write(_TOO_LARGE)
        writer.close()
        await writer.wait_closed()

    def _route(self, environ: dict[str, Any], start: Callable[..., object]) -> Iterable[bytes]:
        if (method := environ["REQUEST_METHOD"]) not in ("GET", "HEAD"):
            status = "405 Method Not Allowed"
        elif environ["PATH_INFO"] not in ("/metrics", "/"):
            status = "404 Not Found"
        else:
            self.intervals.note(Reader.of(environ), time.monotonic())
            with self._faults.guard("export", "answer a scrape"):
                body = self._metrics(environ | {"REQUEST_METHOD": "GET", "QUERY_STRING": ""}, start)
                return list(body) if method == "GET" else iter([b""])
            status = "500 Internal Server Error"
        start(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]


class _Exchange(WSGIRequestHandler):
    """A request that has been read, and its reply. Both are in memory, so nothing blocks."""

    wfile: io.BytesIO

    def setup(self) -> None:
        self.rfile, self.wfile = io.BytesIO(self.request), io.BytesIO()

    def finish(self) -> None:
        """The reply stays open to be read."""

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

"""Serving /metrics, and nothing else, in a way that no client can stall."""

import asyncio
import contextlib
import errno
import gzip
import socket
import time
from collections.abc import Callable

from exporter.outputs.prometheus import CONTENT_TYPE
from exporter.watcher import threads

PORTS_TRIED = 256
_MAX_REQUEST = 8192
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
    def __init__(self, listener: socket.socket, render: Callable[[], bytes]) -> None:
        self.listener, self._render = listener, render
        self.port: int = listener.getsockname()[1]
        self._clients: dict[asyncio.StreamWriter, None] = {}  # oldest first
        self._stop: Callable[[], object] = listener.close
        threads.start(asyncio.run, self._serve())

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._stop()

    async def _serve(self) -> None:
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop = lambda: loop.call_soon_threadsafe(stopped.set)
        with contextlib.suppress(OSError):
            server = await asyncio.start_server(
                self._client, sock=self.listener, limit=_MAX_REQUEST
            )
            await stopped.wait()
            server.close()

    async def _client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients[writer] = None
        if len(self._clients) > _MOST_CLIENTS:
            self._drop(next(iter(self._clients)))
        try:
            await asyncio.wait_for(self._answer(reader, writer), _DEADLINE)
        except Exception:  # whatever a client does, the next one must be served
            pass
        finally:
            self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._clients.pop(writer, None)
        writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        headers, request = ["Connection: close"], b""
        try:
            request = await reader.readuntil(b"\r\n\r\n")
            status, body = self._route(request)
        except asyncio.LimitOverrunError:
            status, body = "431 Request Header Fields Too Large", b"At most 8 kB.\n"
        if any(b"gzip" in line for line in request.lower().split(b"\naccept-encoding:")[1:2]):
            body = gzip.compress(body, 1)
            headers.append("Content-Encoding: gzip")
        headers += [f"Content-Type: {CONTENT_TYPE}", f"Content-Length: {len(body)}"]
        writer.write("\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode())
        if not request.startswith(b"HEAD "):
            writer.write(body)
        writer.close()
        await writer.wait_closed()

    def _route(self, request: bytes) -> tuple[str, bytes]:
        method, _, rest = request.partition(b" ")
        if method not in (b"GET", b"HEAD"):
            return "405 Method Not Allowed", b"Only GET.\n"
        if rest.partition(b" ")[0].partition(b"?")[0] not in (b"/metrics", b"/"):
            return "404 Not Found", b"Only /metrics.\n"
        return "200 OK", self._render()

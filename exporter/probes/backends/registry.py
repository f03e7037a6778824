"""Choosing each group's backends, and polling them all."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.backends.base import Backend
from exporter.probes.backends.classic_nccl import ClassicNccl
from exporter.probes.backends.device import DeviceBackend
from exporter.probes.backends.gloo import Gloo
from exporter.probes.backends.gpu import Gpu
from exporter.probes.backends.nccl2 import Nccl2
from exporter.probes.backends.sampling import FASTEST_POLL
from exporter.probes.call_log import CallLog, Group

_LONGEST_POLL = 0.2  # for which a thread of the job's waits


def backend_class(torch_backend: Any) -> type[DeviceBackend] | None:
    """None if its calls end on the host."""
    name = torch_backend.name()
    if name in ("gloo", "mpi") or name.startswith("fake"):
        return None
    if not name.startswith("nccl"):
        return DeviceBackend
    return ClassicNccl if hasattr(torch_backend, "uid") else Nccl2


class Backends:
    """All of a rank's backends. One lock keeps our polls apart from graph captures and the exit."""

    def __init__(self, log: CallLog, poll_within: Callable[[float], None]) -> None:
        self._log, self._poll_within = log, poll_within
        self.host, self.gpu = Gloo(log, poll_within), Gpu(log.writer)
        self._devices: dict[Group, DeviceBackend] = {}
        self._streams: dict[Group, DeviceBackend] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._ticked_at, self._progress = monotonic(), 0

    def of(self, group: Group, process_group: Any) -> tuple[Backend, Backend]:
        """For the group's calls on the CPU, and for those on a device."""
        torch_backend, is_wrapped = torch_api.device_backend(process_group)
        if torch_backend is None or (kind := backend_class(torch_backend)) is None:
            return self.host, self.host
        backend = self._devices[group] = kind(torch_backend, self._log, self.gpu, self._poll_within)
        if is_wrapped:
            backend.direct = None
        return self.host, backend

    def of_stream(self, group: Group) -> Backend:
        """For the group's calls that bypass torch: they end when the current stream gets there."""
        if group not in self._streams:
            self._streams[group] = DeviceBackend(None, self._log, self.gpu, self._poll_within)
        return self._streams[group]

    def one_of_each_kind(self) -> list[Backend]:
        return [*{type(each): each for each in list(self._devices.values())}.values(), self.host]

    @contextlib.contextmanager
    def inside_torch(self, patience: float = 0.0) -> Iterator[bool]:
        """Gives False if we must keep out of torch for now."""
        locked = self._lock.acquire(timeout=patience)
        try:
            yield locked and not self._closed
        finally:
            if locked:
                self._lock.release()

    def poll(self) -> float:
        """On our own thread. Returns the seconds until it is worth looking again."""
        with self.inside_torch() as allowed:
            if not allowed:
                return math.inf if self._closed else FASTEST_POLL
            self.gpu.bind_own_thread()
            return self._poll_all()

    def tick(self) -> None:
        with self.inside_torch() as allowed:
            if not allowed:
                return
            devices, now = self._on_devices(), monotonic()
            samplers = [each for device in devices for each in device.samplers if each.calls > 0.5]
            for sampler in samplers:
                sampler.age(now - self._ticked_at, len(samplers))
            progress = self._log.cells[board.PROGRESS]
            stands_still = progress == self._progress
            self._progress, self._ticked_at = progress, now
            self.gpu.note_stream(stands_still and not all(each.is_idle for each in devices))
            self.gpu.look()

    def on_step(self) -> None:
        self._log.on_step()
        self.gpu.on_step()
        if self.host.works:
            with self.inside_torch() as allowed:
                if allowed:
                    self.host.poll()
        self.host.on_step()

    def capture_begins(self, graph: object) -> None:
        self.gpu.captures.add(id(graph))
        with self._lock:  # a poll that has begun may still ask the device
            pass

    def capture_ends(self, graph: object) -> None:
        self.gpu.captures.discard(id(graph))

    def forget(self, group: Group) -> None:
        """The group is being destroyed, so nothing of it is pending any more."""
        with self.inside_torch(_LONGEST_POLL) as allowed:
            if allowed:
                self._poll_all(last=True)
            self.host.forget(group)
            for backends in (self._devices, self._streams):
                if device := backends.pop(group, None):
                    device.close()

    def close(self) -> None:
        """A daemon thread that is inside torch while Python shuts down aborts the process."""
        with self.inside_torch(_LONGEST_POLL) as allowed:
            self._closed = True
            if allowed:
                self._poll_all(last=True)
                for device in self._on_devices():
                    device.close()

    def _poll_all(self, last: bool = False) -> float:
        return min([self.host.poll(), *(each.poll(thorough=last) for each in self._on_devices())])

    def _on_devices(self) -> list[DeviceBackend]:
        return [*self._devices.values(), *self._streams.values()]

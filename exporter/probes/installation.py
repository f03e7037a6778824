"""Patching torch for a probe, and keeping that right across fork and exit."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from exporter.probes import torch_api
from exporter.probes.frameworks.ray import watch_ray
from exporter.probes.frameworks.trainers import Trainers
from exporter.probes.imports import AfterImport
from exporter.probes.probe import Probe
from exporter.probes.timing.hooks import watch_time
from exporter.probes.waits import dead_threads, sockets
from exporter.probes.watcher_link import HostWatcher, allow_tracing
from exporter.settings import Settings


class _WhenDropped:
    """atexit drops its handlers' arguments once the last handler has run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class Installation:
    """Our patches to torch, and the probe that they report to."""

    def __init__(self, settings: Settings, host: HostWatcher) -> None:
        self._host = host
        self.probe = Probe(settings, host)
        self._patches = torch_api.Patches()
        self._kernels = torch_api.Patches()  # a forked child must not touch the dispatcher's lock
        self._ray = torch_api.Patches()
        self._closed = False
        atexit.register(self._at_exit, _WhenDropped(self._after_exit_handlers))
        os.register_at_fork(after_in_child=self._after_fork)
        self._import = AfterImport("torch", self._start)
        watch_ray(self._ray, lambda: self.probe)
        self.probe.await_torch()

    def close(self) -> None:
        self._closed = True
        atexit.unregister(self._at_exit)
        self._import.cancel()
        self.probe.close()
        self._ray.undo()
        self._kernels.undo()
        self._patches.undo()

    def _start(self) -> None:
        guard = self.probe.writer.guard
        with guard("compiled code"):
            torch_api.hide_from_compiler("exporter")
        self._patch()
        if self.probe.has_groups:
            with guard("collectives"):
                torch_api.intercept_operators(
                    self._kernels, lambda name: self.probe.groups.taps.get(name)
                )
        with guard("this rank"):
            self.probe.start()

    def _patch(self) -> None:
        """Each feature fails alone."""
        probe, patches = self.probe, self._patches
        guard, steps, backends = probe.writer.guard, probe.steps, probe.backends

        def guarded(action: Callable[..., None]) -> Callable[..., None]:
            def call(*args: Any) -> None:
                try:
                    action(*args)
                except Exception as error:
                    probe.writer.fault("steps", error)

            return call

        with guard("steps"):
            after = guarded(steps.after_optimizer)
            torch_api.watch_optimizers(patches, steps.before_optimizer, after)
        Trainers(patches, steps, probe.writer)
        with guard("steps that a scaler skips"):
            torch_api.watch_scalers(patches, probe.writer.progress)
        with guard("where the time goes"):
            watch_time(patches, probe.writer, probe.kinds, probe.peer_waits)
        with guard("evaluations"):
            torch_api.watch_evaluations(patches, probe.step_log.note_evaluation)
        with guard("CUDA graphs"):
            torch_api.watch_graphs(
                patches, backends.capture_begins, backends.capture_ends, probe.writer.progress
            )
        with guard("ranks of mp.spawn before they join"):
            # A forked child enters through its parent's wrapper, with a probe of its own.
            torch_api.watch_spawn(patches, guarded(lambda index: self.probe.spawned(index)))
        with guard("threads that die"):
            dead_threads.watch_threads(patches, probe.writer)
        with guard("short connections"):
            sockets.watch_closing(patches, probe.writer.cells)
        if not sys.modules["torch"].distributed.is_available():
            return
        with guard("waits for the store"):
            torch_api.watch_native_waits(patches, probe.writer.cells, probe.writer.reals)
        with guard("process groups"):
            torch_api.watch_groups(patches, probe.groups)
            probe.has_groups = True
        with guard("waits for collectives"):
            timed, followed = probe.peer_waits.wrap_wait, backends.host.wrap_wait
            torch_api.watch_waits(patches, lambda wait: timed(followed(wait)))
        if sys.modules["torch"].distributed.is_nccl_available() and not torch_api.has_hooks():
            with guard("NCCL's calls cheaply"):
                torch_api.watch_direct_calls(patches, probe.groups.taps_by_object)
        with guard("coalesced collectives"):
            torch_api.watch_coalescing(patches, probe.coalescing_started, probe.coalescing_ended)

    def _at_exit(self, _: object) -> None:
        if not self._closed:
            self.probe.at_exit()

    def _after_exit_handlers(self) -> None:
        for probe in (self.probe, *_inherited):
            with probe.writer.guard("the exit"):
                probe.groups.detach()

    def _after_fork(self) -> None:
        """The child must not write on its parent's board, and may become a rank itself."""
        if self._closed:
            return
        parent = self.probe
        parent.abandon()
        allow_tracing(parent.link.watcher if parent.link else 0)
        # Freeing the parent's Works here could wait for threads that the child does not have.
        _inherited.append(parent)
        try:
            self.probe = Probe(parent.settings, self._host, forked=True)
        except OSError:
            self._closed = True
        self.probe.writer.facts["faults"] = dict(parent.writer.facts["faults"])  # warned of already
        self._patches.undo()
        if "torch" in sys.modules and not self._closed:
            self._patch()


_inherited: list[Probe] = []

"""Putting the timers into torch, and into the libraries that the job imports later."""

import sys
from collections.abc import Callable
from typing import Any

from exporter import board
from exporter.probes.board_writer import BoardWriter
from exporter.probes.imports import AfterImport
from exporter.probes.timing.kinds import Kinds
from exporter.probes.timing.peer_waits import FEATURE, PeerWaits
from exporter.probes.torch_api import Patches, timing


def watch_time(patches: Patches, writer: BoardWriter, kinds: Kinds, waits: PeerWaits) -> None:
    """Each feature fails alone."""

    def on_import(name: str, feature: str, patch: Callable[[Any], None]) -> None:
        def action() -> None:
            with writer.guard(feature):
                patch(sys.modules[name])

        patches.on_undo(AfterImport(name, action, may_be_loading=True).cancel)

    saving, checkpoints = timing.timed_as(kinds, board.CHECKPOINT), "the time in checkpoints"
    kinds.watch_garbage(patches)
    with writer.guard("the time in data loaders"):
        timing.watch_loaders(patches, timing.timed_as(kinds, board.DATA))
    with writer.guard(checkpoints):
        timing.watch_saves(patches, saving)
    with writer.guard(FEATURE):
        timing.watch_stream_waits(patches, waits)
    on_import(
        "torch.distributed.checkpoint.state_dict_saver",
        checkpoints,
        lambda module: timing.watch_sharded_saves(patches, module, saving),
    )
    on_import(
        "safetensors.torch", checkpoints, lambda module: patches.wrap(module, "save_file", saving)
    )
    on_import(
        "torch._dynamo.callback",
        "the time in the compiler",
        lambda module: timing.watch_compiler(patches, module, kinds, board.COMPILE),
    )
    on_import(
        "torch.distributed._functional_collectives",
        FEATURE,
        lambda module: timing.watch_functional_waits(patches, module, waits),
    )

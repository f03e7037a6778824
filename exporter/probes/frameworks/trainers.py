"""Trainers that number their steps: Transformers, Lightning and DeepSpeed."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from exporter.probes.board_writer import BoardWriter
from exporter.probes.imports import AfterImport
from exporter.probes.steps import Steps
from exporter.probes.torch_api.patches import Function, Patches, torch

_FEATURE = "the trainer's own step"


class Trainers:
    """Patches each library when the job imports it, and tells `Steps` what it says."""

    def __init__(self, patches: Patches, steps: Steps, writer: BoardWriter) -> None:
        self._patches, self._steps, self._guard = patches, steps, writer.guard
        self._on_import("transformers.trainer_callback", self._patch_transformers)
        self._on_import("deepspeed.runtime.engine", self._patch_deepspeed)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            for kind in ("automatic", "manual"):
                patch = partial(self._patch_lightning, f"_{kind.title()}Optimization")
                self._on_import(f"{package}.loops.optimization.{kind}", patch)

    def _on_import(self, name: str, patch: Callable[[Any], None]) -> None:
        def action() -> None:
            with self._guard(_FEATURE):
                patch(sys.modules[name])

        # It may be the module whose import of torch has installed us.
        self._patches.on_undo(AfterImport(name, action, may_be_loading=True).cancel)

    def _patch_transformers(self, module: Any) -> None:
        """Trainers that replace the training loop, as TRL's do, still send these events."""
        steps = self._steps

        def begin(state: Any) -> None:
            steps.lead(state, state.global_step, outermost=True)

        def step(state: Any) -> None:
            steps.trainer_stepped(state, state.global_step)

        def wrap(original: Function) -> Function:
            def call_event(handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
                if action := actions.get(event):
                    with self._guard(_FEATURE):
                        action(args[1])
                return original(handler, event, *args, **kwargs)

            return call_event

        actions: dict[str, Callable[[Any], None]] = {
            "on_train_begin": begin,
            "on_step_end": step,
            "on_train_end": steps.release,
        }
        self._patches.wrap(module.CallbackHandler, "call_event", wrap)

    def _patch_lightning(self, loop: str, module: Any) -> None:
        self._patches.wrap(getattr(module, loop), "run", self._leading("trainer.global_step"))

    def _patch_deepspeed(self, module: Any) -> None:
        engine, wrap = module.DeepSpeedEngine, self._patches.wrap
        wrap(engine, "_take_model_step", self._leading("global_steps"))
        # Some versions of ZeRO step their optimizer once, to make it allocate its state.
        for method in ("_configure_optimizer", "load_checkpoint"):
            wrap(engine, method, self._leading("global_steps", may_step=False))

    def _leading(self, attribute: str, may_step: bool = True) -> Callable[[Function], Function]:
        """During such a method, what steps is a part of its object's step."""
        steps, guard, number = self._steps, self._guard, attrgetter(attribute)
        is_compiling = torch().compiler.is_dynamo_compiling

        def wrap(original: Function) -> Function:
            def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                if is_compiling():
                    return original(trainer, *args, **kwargs)
                before = None
                with guard(_FEATURE):
                    steps.lead(trainer, before := number(trainer))
                try:
                    return original(trainer, *args, **kwargs)
                finally:
                    if before is not None:
                        with guard(_FEATURE):
                            after = number(trainer)
                            if may_step and (after != before or steps.led_a_step):
                                steps.trainer_stepped(trainer, after)
                            steps.release(trainer, after)

            return method

        return wrap

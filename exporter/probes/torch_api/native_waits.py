"""Waits that torch does in C++, where no frame shows them: for the store, and for a future."""

import math
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from exporter import board
from exporter.probes.torch_api.patches import Function, Patches, hide_code, native, torch

_STORE_METHODS = ("get", "multi_get", "wait", "queue_pop", "check", "add")


def watch_native_waits(patches: Patches, cells: memoryview, reals: "memoryview[float]") -> None:
    """Methods that return at once are here because loops poll them."""

    def noting(name: str, cell: int) -> Callable[[Function], Function]:
        def wrap(original: Function) -> Function:
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                if get_ident() != cells[board.TRAINING_THREAD]:
                    return original(self, *args, **kwargs)
                try:
                    reals[cell] = math.inf
                    return original(self, *args, **kwargs)
                finally:
                    reals[cell] = monotonic()

            # pybind11 tells this from a Python override by its name and its first argument.
            method.__code__ = hide_code(method.__code__.replace(co_name=name))
            return method

        return wrap

    for owner, cell, names in (
        (native().Store, board.IN_STORE_AT, _STORE_METHODS),
        (native().Work, board.IN_FUTURE_AT, ("is_completed",)),
        (torch()._C.Future, board.IN_FUTURE_AT, ("wait", "done")),
    ):
        for name in names:
            if name in vars(owner):
                patches.wrap(owner, name, noting(name, cell))

"""Changing torch in a way that can be undone, and that torch.compile does not notice."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]


@functools.cache  # as an import ends, its module leaves `sys.modules` for a moment
def torch() -> Any:
    return sys.modules["torch"]


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def native() -> Any:
    return torch()._C._distributed_c10d


def is_torch_file(path: str) -> bool:
    return path.startswith(os.path.dirname(torch().__file__) + os.sep)


def keep_forever(thing: object) -> None:
    """So that its destructor never runs, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Patches:
    """A set of changes to torch that are undone together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        original, stored = getattr(owner, name), vars(owner)[name]
        wrapper = functools.wraps(original)(make(original))
        setattr(owner, name, wrapper)

        def unwrap() -> None:
            if vars(owner).get(name) is wrapper:  # if it was wrapped again, that wrapper must stay
                setattr(owner, name, stored)

        self.on_undo(unwrap)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def hide_from_compiler(package: str) -> None:
    """Dynamo compiles any Python frame that starts inside a compiled region, our hooks included."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(f"{package}.")]
    for code in (code for module in modules for code in _own_code(module, module.__name__)):
        hide_code(code)


def hide_code(code: CodeType) -> CodeType:
    frames = torch()._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)
    return code


def _own_code(owner: ModuleType | type, module: str) -> Iterator[CodeType]:
    for value in vars(owner).values():
        value = getattr(value, "__wrapped__", value) if isinstance(value, FunctionType) else value
        if isinstance(value, type) and value.__module__ == module:
            yield from _own_code(value, module)
        elif isinstance(value, FunctionType) and value.__module__ == module:
            yield from _nested(value.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

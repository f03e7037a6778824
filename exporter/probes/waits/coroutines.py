"""Following a task to the `await` that holds it up. A thread's stack shows only its event loop."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_MOST_TASKS = 20
_WAITS_FOR_TASKS = ("/asyncio/tasks.py", "/asyncio/taskgroups.py")


def follow(task: Any) -> tuple[list[FrameType], Any]:
    """The suspended frames, innermost first, and the plain future that the innermost awaits."""
    asyncio = sys.modules["asyncio"]
    frames: list[FrameType] = []
    seen: list[Any] = []
    while isinstance(task, asyncio.Task) and task not in seen and len(seen) < _MOST_TASKS:
        seen.append(task)
        frames += (own := list(_frames(task)))
        awaited = task._fut_waiter
        while children := [each for each in getattr(awaited, "_children", ()) if not each.done()]:
            awaited = min(children, key=_sleeps)
        if not isinstance(awaited, asyncio.Task) and own and _waits_for_tasks(own[-1]):
            others = asyncio.all_tasks(task.get_loop()).difference(seen)
            awaited = min(filter(_is_awaited, others), key=_sleeps, default=awaited)
        task = awaited
    return frames[::-1], task


def source_of(future: Any) -> Any:
    """The future whose result asyncio will copy into this one, across threads."""
    callbacks = getattr(future, "_done_callbacks", None) or [
        callback for callback, _ in getattr(future, "_callbacks", None) or ()
    ]
    for callback in callbacks:
        if getattr(callback, "__name__", "") == "_call_check_cancel":
            cells = dict(zip(callback.__code__.co_freevars, callback.__closure__, strict=True))
            return cells["source"].cell_contents
    return None


def _frames(task: Any) -> Iterator[FrameType]:
    """Outermost first."""
    coroutine = task.get_coro() if hasattr(task, "get_coro") else None
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def _waits_for_tasks(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_WAITS_FOR_TASKS) and frame.f_code.co_name != "sleep"


def _is_awaited(task: Any) -> bool:
    """wait() and task groups leave a callback of asyncio's own on their tasks."""
    callbacks = (getattr(callback, "func", callback) for callback, _ in task._callbacks or ())
    return any(str(getattr(each, "__module__", "")).startswith("asyncio") for each in callbacks)


def _sleeps(task: Any) -> bool:
    """Or queues for its turn. Either way, some other task is more likely the stuck one."""
    return any(frame.f_code.co_name in ("sleep", "acquire") for frame in _frames(task))

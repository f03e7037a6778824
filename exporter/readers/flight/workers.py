"""Reads files in child processes with limits, since a tiny pickle can ask for any memory or time.

Each child has a fixed share of the files, so if it dies we know which file it was reading.
"""

import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

from exporter.readers.incident_files import BadFile

T = TypeVar("T")

MAX_MEMORY = 384 << 20  # for one file
MAX_CPU_SECONDS = 5
_MOST_CHILDREN = 4


def read_all(read: Callable[[str], T], paths: Sequence[str]) -> Iterator[tuple[str, T | BadFile]]:
    """What `read` returns or raises for each path, in no fixed order."""
    count = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
    shares = [deque(paths[index::count]) for index in range(count)]
    children: dict[Connection, tuple[BaseProcess, deque[str]]] = {}
    try:
        while shares or children:
            for share in filter(None, shares):
                receiver, child = _start(read, share)
                children[receiver] = child, share
            shares = []
            for receiver in cast(list[Connection], wait(list(children)) if children else []):
                child, share = children[receiver]
                try:
                    result = receiver.recv()
                except EOFError:
                    del children[receiver]
                    receiver.close()
                    child.join()
                    if share:
                        yield share.popleft(), _why_it_died(child.exitcode)
                        shares.append(share)
                else:
                    yield share.popleft(), result
    finally:
        for child, _ in children.values():
            child.kill()
            child.join()


def _start(read: Callable[[str], T], paths: deque[str]) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(read, paths, receiver, sender), daemon=True)
    child.start()
    sender.close()
    return receiver, child


def _serve(
    read: Callable[[str], T], paths: deque[str], receiver: Connection, sender: Connection
) -> None:
    receiver.close()
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)  # to end at once, even inside C code
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + MAX_MEMORY
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    gc.freeze()
    gc.disable()  # looking for cycles while a dump is loaded would double the time
    for path in paths:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        result: T | BadFile
        try:
            result = read(path)
        except BadFile as error:
            result = BadFile(str(error))
        except MemoryError:
            result = BadFile(f"reading it takes more than {MAX_MEMORY >> 20} MiB")
        sender.send(result)
        gc.collect()


def _why_it_died(exit_code: int | None) -> BadFile:
    if exit_code == -signal.SIGPROF:
        return BadFile(f"reading it takes more than {MAX_CPU_SECONDS} s")
    return BadFile(f"damaged: its reader ended with status {exit_code}")

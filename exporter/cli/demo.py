"""`hang-exporter demo`: a real three-rank job, of which one rank hangs."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from exporter import identity
from exporter.cli import CommandError, watchers
from exporter.outputs.text import PREFIX

RANKS, IDLE_LIMIT = 3, 5
_DEADLINE = 180.0
# Written out as a file of its own: the exporter never blames a line inside its package.
_SCRIPT = """\
import queue
import signal

import torch
import torch.distributed as dist

signal.alarm(240)  # should the demo be killed, its ranks do not stay


def next_batch(step):
    if step == 20 and dist.get_rank() == 1:
        print("Rank 1 now waits for a batch that will never come.", flush=True)
        return queue.Queue().get()
    return torch.randn(8, 32)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100):
    optimizer.zero_grad()
    model(next_batch(step)).square().mean().backward()
    optimizer.step()
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs no GPU and no server."


def main(options: argparse.Namespace) -> int:
    folder = Path(tempfile.mkdtemp(prefix="hang-exporter-demo-"))
    (script := folder / "train.py").write_text(_SCRIPT)
    print(f"Training on {RANKS} ranks, with an idle limit of {IDLE_LIMIT} s instead of 30 s.")
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    run, (output, sink) = f"demo-{os.getpid()}", os.pipe()
    ranks: list[subprocess.Popen[bytes]] = []
    timer = threading.Timer(_DEADLINE, _end, [ranks])
    try:
        environ = _environment(folder, run)
        for rank in range(RANKS):
            command = [sys.executable, "-m", "exporter", "run", "--", sys.executable, str(script)]
            env = {**environ, "RANK": str(rank)}
            ranks.append(subprocess.Popen(command, env=env, stdout=sink, stderr=sink))
        os.close(sink)
        timer.start()
        found = _relay(output)
    finally:
        timer.cancel()
        _end(ranks)
        _wait_for_watcher(run)
    if not found:
        raise CommandError("the demo gave no verdict; `hang-exporter doctor` may say why")
    print(f"\nThe job has been ended. For every stack, run: hang-exporter report {folder}")
    return 0


def _environment(folder: Path, run: str) -> dict[str, str]:
    """The demo must not page anyone, nor run the user's on-hang command."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    foreign = ("HANG_EXPORTER_", "OTEL_", "MILES_", "TORCHELASTIC_", "_HANG_EXPORTER_")
    inherited = {name: v for name, v in os.environ.items() if not name.startswith(foreign)}
    return inherited | {
        "PYTHONWARNINGS": "ignore",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(RANKS),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HANG_EXPORTER_RUN": run,
        "HANG_EXPORTER_DIR": str(folder),
        "HANG_EXPORTER_IDLE_LIMIT": str(IDLE_LIMIT),
        "OTEL_EXPORTER_PROMETHEUS_PORT": "0",
    }


def _relay(descriptor: int) -> bool:
    """Show the job's output up to the end of the verdict."""
    with open(descriptor, errors="replace", closefd=False) as output:
        for line in output:
            print(line, end="", flush=True)
            if line.startswith(f"{PREFIX} Incident file:"):
                return True
    return False


def _end(ranks: list["subprocess.Popen[bytes]"]) -> None:
    for rank in ranks:
        with contextlib.suppress(OSError):
            rank.kill()
    for rank in ranks:
        rank.wait()


def _wait_for_watcher(run: str) -> None:
    key, deadline = identity.watcher_key({}, run, None, None), time.monotonic() + 15
    while watchers.process_exists(key) and time.monotonic() < deadline:
        time.sleep(0.05)

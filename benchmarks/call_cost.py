"""What each kind of call costs the thread that makes it: python -m benchmarks.call_cost [BACKEND…].

HANG_EXPORTER_TEST_PYTHON chooses the torch. NCCL runs on the stand-in, or with
HANG_EXPORTER_TEST_GPU=1 on hardware.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.overhead import one_watcher, start
from tests.support import nccl
from tests.support.waiting import free_port

JOB = Path(__file__).with_name("call_cost_job.py")
SHALLOW, DEEP = 0, 45  # frames added to the job's own, of which there are about six
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}


def measure(backend, size, depth, mode, **env):
    with tempfile.TemporaryDirectory() as folder, one_watcher() as watcher:
        env |= watcher | {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
        env |= {"MASTER_PORT": str(free_port())}
        if backend == "nccl":
            env |= nccl.environment(folder) | {"STANDIN_MS": "0", "STANDIN_SPIN": "0"}
        arguments = (backend, str(depth), mode)
        ranks = [start(*arguments, script=JOB, RANK=str(rank), **env) for rank in range(size)]
        outputs = [rank.communicate()[0] for rank in ranks]
    return json.loads(outputs[0])


def table(backend):
    print(f"{backend:24} bare µs  recorder µs  ours µs  ratio  ratio, deep stack")
    for size in (1, 2):
        shallow, deep = (measure(backend, size, depth, "both") for depth in (SHALLOW, DEEP))
        without_recorder = measure(backend, size, SHALLOW, "bare", **NO_RECORDER)
        for kind in shallow[0]["bare"]:
            # The least of the rounds, since these two come from different processes.
            on, off = (min(r["bare"][kind] for r in each) for each in (shallow, without_recorder))
            ratio, deep_ratio = (
                statistics.median(r["ours"][kind] / r["bare"][kind] for r in rounds)
                for rounds in (shallow, deep)
            )
            print(
                f"{kind:24} {on * 1e6:7.1f} {(on - off) * 1e6:12.1f} {on * (ratio - 1) * 1e6:8.1f}"
                f" {ratio:6.2f} {deep_ratio:6.2f}",
                flush=True,
            )
    for rate, found in measure(backend, 1, SHALLOW, "paced").items():
        print(
            f"the mix at {rate} calls a second: {found['bare'] * 1e6:.0f} µs bare,"
            f" ratio {found['ours'] / found['bare']:.2f}; our thread takes {found['thread']:.2%}"
            " of a core"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["gloo", *["nccl"] * bool(nccl.backend())]:
        table(name)

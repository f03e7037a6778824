"""Jobs that fail, and jobs on a machine whose kernel files are prepared."""

import json

from tests.support import nccl
from tests.support.job import JOBS, Job

PLAN = {"backend": "gloo", "ranks": 3, "rank": 1, "step": 40, "record": False}
PLAN |= {"cleanup": "none", "cleanup_seconds": 0}
PORT = "class/infiniband/mlx5_0/ports"


def prepared_machine(folder):
    """A command's prefix, under which `vmstat` and `class` in the folder stand for the kernel's."""
    for port, state, times_down in ((1, "4: ACTIVE", 2), (2, "1: DOWN", 0)):
        (counters := folder / PORT / str(port) / "counters").mkdir(parents=True)
        (counters / "link_downed").write_text(f"{times_down}\n")
        (counters.parent / "state").write_text(f"{state}\n")
    (folder / "vmstat").write_text("oom_kill 7\n")
    (folder / "disk").mkdir()
    mounts = "mount --bind vmstat /proc/vmstat; mount --bind class /sys/class"
    mounts += "; mount -t tmpfs -o size=2m none disk"
    return ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "-"]


def failing_job(folder, **plan):
    plan = PLAN | plan
    env = nccl.environment(folder) if plan["backend"] == "nccl" else {}
    prefix = prepared_machine(folder) if plan["kind"] == "oom" else ()
    arguments = [json.dumps(plan)]
    return Job(folder, JOBS / "fails.py", plan["ranks"], env=env, args=arguments, prefix=prefix)

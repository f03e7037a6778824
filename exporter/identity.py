"""Which job and which rank a process is, from what launchers and schedulers leave behind."""

import os
import re
import socket
import sys
import zlib
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

# Set by us for child processes.
INSIDE_RANK = "_HANG_EXPORTER_INSIDE_RANK"  # a rank's helpers inherit RANK but are not ranks
BEFORE_TORCH = "_HANG_EXPORTER_BEFORE_TORCH"  # the same, of a process that may become a rank
RAY_RUN = "_HANG_EXPORTER_RAY_RUN"  # the name of a Ray job whose driver we watch
WATCHER_KEY = "_HANG_EXPORTER_WATCHER"  # the watcher that `run` has started already

DRIVER_WORLD = "driver"  # of a Ray job

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_LAUNCHERS = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\..*)?|"
    r"deepspeed(\.launcher\..*)?|ft_launcher|dlrover-run|ray|exporter|hang-exporter"
)
Environ = Mapping[str, str]


class Rendezvous(NamedTuple):
    """Where the ranks of one world meet."""

    host: str
    port: str

    @classmethod
    def find(cls, environ: Environ, url: str = "env://") -> "Rendezvous | None":
        parts = urlsplit(url)
        if parts.scheme == "file":
            return cls("file", digest(parts.path))
        if parts.scheme == "tcp":
            return cls(parts.hostname or "", str(parts.port))
        port = environ.get("MASTER_PORT", "").strip()
        return cls(environ.get("MASTER_ADDR", ""), port) if port else None

    @property
    def name(self) -> str:
        local = self.host in ("", "localhost", "::1", "0.0.0.0") or self.host.startswith("127.")
        return f"{host_name() if local else self.host}:{self.port}"


def digest(text: str) -> str:
    data = text.encode(errors="replace")
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


def host_name() -> str:
    return socket.gethostname()


def whole_number(environ: Environ, *names: str) -> int | None:
    texts = (environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if re.fullmatch("[0-9]{1,9}", text)), None)


def rank_and_size(environ: Environ, url: str = "") -> tuple[int, int] | None:
    """As the launcher announces them, before any process group exists."""
    query = {name.upper(): values[0] for name, values in parse_qs(urlsplit(url).query).items()}
    environ = {**environ, **query}
    for rank_name, size_name in (
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ):
        rank, size = whole_number(environ, rank_name), whole_number(environ, size_name)
        if rank is not None and size and rank < size:
            return rank, size
    return None


def attempt(environ: Environ) -> int:
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return sum(whole_number(environ, name) or 0 for name in counts)


def may_restart(environ: Environ) -> bool:
    return (whole_number(environ, "TORCHELASTIC_MAX_RESTARTS") or 0) > 0


def is_launcher() -> bool:
    """Kubernetes operators and srun give a launcher the variables of a rank."""
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return bool(words and _LAUNCHERS.fullmatch(os.path.basename(words[0])))


def scheduler(environ: Environ) -> dict[str, str]:
    """What it takes to requeue the job."""
    found = {"slurm_job_id": environ.get("SLURM_JOB_ID", "")}
    if "KUBERNETES_SERVICE_HOST" in environ:
        found["k8s_namespace"] = environ.get("POD_NAMESPACE") or _service_account_namespace()
        found["k8s_job"] = environ.get("JOB_NAME") or _kubernetes_job(environ)
    return {name: value for name, value in found.items() if value}


def run_name(environ: Environ, rendezvous: Rendezvous | None, origin: int) -> str:
    """Equal on all nodes of a job, and different for two jobs."""
    if ray_run := environ.get(RAY_RUN):
        return ray_run
    known = scheduler(environ)
    if run_id := _torchrun_id(environ):
        # People reuse ids such as 0 or 123, so the scheduler's name for the job comes first.
        return "/".join(filter(None, (_scheduled_name(known), run_id)))
    if ray_job := environ.get("RAY_JOB_ID"):
        return f"ray-{ray_job}"
    if name := _scheduled_name(known):
        return name
    return rendezvous.name if rendezvous else f"{host_name()}-{origin}"


def watcher_key(
    environ: Environ,
    run: str | None,
    rendezvous: Rendezvous | None,
    spawner: int | None,
    size: int = 1,
) -> str:
    """Equal for the ranks of one job on this node, as far as can be told so far."""
    if shared := environ.get(WATCHER_KEY):
        return shared
    if run := run or environ.get(RAY_RUN):
        return digest(f"run {run}")
    if run_id := _torchrun_id(environ):
        return digest(f"torchrun {run_id} {_launcher_folder(environ)}")
    if ray_job := environ.get("RAY_JOB_ID"):
        return digest(f"ray {ray_job}")
    if spawner:
        return digest(f"spawn {spawner}")
    if "TORCHELASTIC_RUN_ID" not in environ:
        if (whole_number(environ, "SLURM_STEP_NUM_TASKS") or 0) > 1:
            return digest(f"slurm {environ.get('SLURM_JOB_ID')} {environ.get('SLURM_STEP_ID')}")
        if "OMPI_COMM_WORLD_RANK" in environ and (mpi_job := environ.get("PMIX_NAMESPACE")):
            return digest(f"mpi {mpi_job}")
    if rendezvous:
        return digest(f"meet {rendezvous.name}")
    return digest(f"{size} children of {os.getppid()}" if size > 1 else f"pid {os.getpid()}")


def _torchrun_id(environ: Environ) -> str:
    run_id = environ.get("TORCHELASTIC_RUN_ID", "none")
    return "" if run_id == "none" else run_id


def _launcher_folder(environ: Environ) -> str:
    """A temporary folder of one torchrun, which it keeps across restarts."""
    return environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]


def _scheduled_name(known: Mapping[str, str]) -> str:
    if "slurm_job_id" in known:
        return f"slurm-{known['slurm_job_id']}"
    if "k8s_job" in known:
        return f"{known.get('k8s_namespace', 'default')}/{known['k8s_job']}"
    return ""


def _service_account_namespace() -> str:
    try:
        with open(_NAMESPACE_FILE) as file:
            return file.read(253).strip()
    except OSError:
        return ""


def _kubernetes_job(environ: Environ) -> str:
    """Operators name a job's pods JOB-0, JOB-worker-3, JOB-node-0-1 and so on."""
    for name in (environ.get("MASTER_ADDR", "").partition(".")[0], host_name()):
        if match := re.fullmatch(r"(.+?)(-(master|worker|node|launcher))?(-\d{1,4}){1,2}", name):
            return match[1]
    return ""

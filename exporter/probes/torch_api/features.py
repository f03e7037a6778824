"""What this torch lets us do, in words."""

from exporter.probes.torch_api.operations import has_hooks
from exporter.probes.torch_api.patches import c10d, native, torch
from exporter.probes.torch_api.recorders import nccl_setting


def features() -> list[tuple[bool, str]]:
    """Whether each feature works, and what to tell the user."""
    found = [(True, f"version {torch().__version__}")]
    if not torch().distributed.is_available():
        return [*found, (False, "has no torch.distributed, so only steps are counted")]
    handlers: list[str] = getattr(native(), "_get_handler_names", list)()
    recorders = {"fr_trace_json", "dump_nccl_trace_json"}
    newer = "a newer torch has them"
    for works, if_so, if_not in (
        (
            hasattr(c10d(), "_new_process_group_helper"),
            "process groups can be followed",
            "process groups cannot be followed, so only steps are counted",
        ),
        (has_hooks(), "has collective hooks", f"no collective hooks, so calls cost more; {newer}"),
        ("wait_counter_values" in handlers, "has wait counters", f"no wait counters; {newer}"),
        (
            not recorders.isdisjoint(handlers),
            "flight recorder dumps can be saved",
            f"no flight recorder dumps; {newer}",
        ),
    ):
        found.append((works, if_so if works else if_not))
    if torch().distributed.is_nccl_available():
        timed = nccl_setting("ENABLE_TIMING")
        advice = "are timed" if timed else "are timed only with TORCH_NCCL_ENABLE_TIMING=1"
        found.append((True, f"has NCCL; its collectives on the GPU {advice}"))
    return found

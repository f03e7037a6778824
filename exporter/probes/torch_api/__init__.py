"""All that we use of torch's private API. Each feature is looked for, never assumed by version.

Nothing here imports torch before the job has.
"""

from exporter.probes.torch_api.control import open_control_socket
from exporter.probes.torch_api.features import features
from exporter.probes.torch_api.operations import (
    Status,
    add_hooks,
    backward_code,
    barrier_is_on_cpu,
    classic_nccl_status,
    device_durations,
    failure,
    flight_record,
    has_hooks,
    hook_op_reader,
    hook_tensors,
    intercept_operators,
    is_capturing,
    remove_hooks,
    result_future,
    sequence_number,
    status_key,
    watch_all_reduce,
    watch_coalescing,
    watch_waits,
)
from exporter.probes.torch_api.patches import (
    Patches,
    hide_from_compiler,
    is_torch_file,
    keep_forever,
)
from exporter.probes.torch_api.training import (
    is_loader_worker,
    spawn_index,
    watch_graphs,
    watch_optimizers,
    watch_scalers,
    watch_spawn,
)
from exporter.probes.torch_api.world import (
    GroupPlan,
    backends,
    existing_groups,
    group_name,
    group_registry,
    own_rank,
    watch_groups,
)

__all__ = [
    "GroupPlan",
    "Patches",
    "Status",
    "add_hooks",
    "backends",
    "backward_code",
    "barrier_is_on_cpu",
    "classic_nccl_status",
    "device_durations",
    "existing_groups",
    "failure",
    "features",
    "flight_record",
    "group_name",
    "group_registry",
    "has_hooks",
    "hide_from_compiler",
    "hook_op_reader",
    "hook_tensors",
    "intercept_operators",
    "is_capturing",
    "is_loader_worker",
    "is_torch_file",
    "keep_forever",
    "open_control_socket",
    "own_rank",
    "remove_hooks",
    "result_future",
    "sequence_number",
    "spawn_index",
    "status_key",
    "watch_all_reduce",
    "watch_coalescing",
    "watch_graphs",
    "watch_groups",
    "watch_optimizers",
    "watch_scalers",
    "watch_spawn",
    "watch_waits",
]  # fmt: skip

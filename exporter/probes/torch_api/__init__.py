"""All that we use of torch's private API. Each feature is looked for, never assumed by version.

Nothing here imports torch before the job has.
"""

from exporter.probes.torch_api.control import open_control_socket
from exporter.probes.torch_api.cuda import (
    capture_test,
    current_stream,
    device_uuid,
    free_memory,
    mark_stream,
    most_used_device,
    nccl_version,
    use_device,
    uses_cuda,
)
from exporter.probes.torch_api.direct_calls import watch_direct_calls
from exporter.probes.torch_api.features import features
from exporter.probes.torch_api.native_waits import watch_native_waits
from exporter.probes.torch_api.operations import (
    add_hooks,
    failure,
    has_hooks,
    hook_reader,
    intercept_operators,
    remove_hooks,
    result_future,
    sequence_reader,
    watch_coalescing,
    watch_waits,
)
from exporter.probes.torch_api.patches import (
    Patches,
    hide_from_compiler,
    is_torch_file,
    keep_forever,
)
from exporter.probes.torch_api.recorders import (
    classic_flight_record,
    classic_status,
    flight_record,
    nccl_setting,
    timed_entries,
    turn_recorder_on,
)
from exporter.probes.torch_api.timing import after_backward, backward_pass, timed_mark
from exporter.probes.torch_api.training import (
    is_loader_worker,
    spawn_index,
    watch_evaluations,
    watch_graphs,
    watch_optimizers,
    watch_scalers,
    watch_spawn,
)
from exporter.probes.torch_api.world import (
    GroupPlan,
    default_group,
    device_backend,
    existing_groups,
    group_name,
    group_registry,
    own_rank,
    watch_groups,
)

__all__ = [
    "GroupPlan", "Patches", "add_hooks", "after_backward", "backward_pass", "capture_test",
    "classic_flight_record", "classic_status", "current_stream", "default_group", "device_backend",
    "device_uuid", "existing_groups", "failure", "features", "flight_record", "free_memory",
    "group_name", "group_registry", "has_hooks", "hide_from_compiler", "hook_reader",
    "intercept_operators", "is_loader_worker", "is_torch_file", "keep_forever", "mark_stream",
    "most_used_device", "nccl_setting", "nccl_version", "open_control_socket", "own_rank",
    "remove_hooks", "result_future", "sequence_reader", "spawn_index", "timed_entries",
    "timed_mark", "turn_recorder_on", "use_device", "uses_cuda", "watch_coalescing",
    "watch_direct_calls", "watch_evaluations", "watch_graphs", "watch_groups", "watch_native_waits",
    "watch_optimizers", "watch_scalers", "watch_spawn", "watch_waits",
]  # fmt: skip

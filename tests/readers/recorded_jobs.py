"""The flight-recorder dumps that a simulated job would leave, in the forms that torch writes."""

import json
import os
import pickle
from collections import Counter

from tests.support.layouts import Layout

BEGAN = 1_750_000_000
TIMEOUT = 600
_KINDS = ("default_pg", "tp", "pp", "dp")  # in the order in which they are made
_NAMES = {"reduce_scatter": "_reduce_scatter_base"}
_TORCH = "/env/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"


class RecordedJob:
    """Devices run a layout's programs in order, while each host is `ahead` calls further on."""

    def __init__(self, shape, steps=3, backend="nccl"):
        self.layout, self.backend = Layout(*shape, steps=steps), backend
        self.programs = {rank: list(each) for rank, each in self.layout.programs.items()}
        self.size, self._lost = self.layout.size, {}
        made = sorted(self.layout.members, key=lambda name: _KINDS.index(_kind(name)))
        self._numbers = {name: str(n) for n, name in enumerate(made)}
        self._listed = {name: str(ranks) for name, ranks in self.layout.members.items()}

    def stop_host(self, rank, index):
        del self.programs[rank][index:], self.layout.programs[rank][index:]

    def lose(self, rank, index):
        """That call ends on its peers only."""
        del self.layout.programs[rank][index + 1 :]
        self._lost[rank] = index

    def replace_call(self, rank, index, op):
        group = self.programs[rank][index][0]
        self.programs[rank][index] = self.layout.programs[rank][index] = (group, op, None)

    def write(self, folder, ahead=0, form="pickle", name="trace_{}", **options):
        self.layout.run(0)
        for rank in range(self.size):
            done = min(self.layout.done[rank], self._lost.get(rank, 1 << 30))
            record = self._record(rank, done, done + 1 + ahead, **options)
            path = folder / name.format(rank)
            path.write_bytes(as_json(record) if form == "json" else pickle.dumps(record, 2))
            os.utime(path, (BEGAN + TIMEOUT + 10,) * 2)
        return folder

    def _record(self, rank, done, issued, ring=2000, only_unfinished=False, depth=0):
        groups, classic = self.layout.groups[rank], self.backend == "nccl"
        counts, entries, status = Counter(), [], {}
        outer = [_frame("/job/train.py", 100 + n, "main") for n in range(depth)]
        stacks = {}
        for index, (group, op, peer) in enumerate(self.programs[rank][:issued]):
            transfer, members = peer is not None, self.layout.members[group]
            counts[group, transfer] += 1
            calls = counts[group, False] + counts[group, True] - (not classic)
            own = status.setdefault(str(groups.index(group)), _status())
            own["last_enqueued_collective"] = number = counts[group, transfer] if classic else calls
            if finished := index < done:
                own["last_completed_collective"] = number
            if index < min(issued, len(self.programs[rank])) - ring or (
                finished and only_unfinished
            ):
                continue
            name = _NAMES.get(op, op)
            if transfer:
                name += (
                    f" {members.index(rank)}{'->' if op == 'send' else '<-'}{members.index(peer)}"
                )
            if op not in stacks:
                stacks[op] = [
                    _frame(_TORCH, 9, op),
                    _frame("/job/model.py", len(op), "step"),
                    *outer,
                ]
            created = BEGAN * 10**9 + index * 10**6
            entries.append({
                **({"frames": list(stacks[op])} if depth else {}),
                "record_id": index, "pg_id": groups.index(group),
                "process_group": (self._numbers[group], _kind(group)),
                "thread_name": "python", "thread_id": "1",
                "collective_seq_id": counts[group, False], "p2p_seq_id": counts[group, True],
                "op_id": calls, "profiling_name": f"{self.backend}:{name}",
                "time_created_ns": created,
                "input_sizes": [[2048, 1, 64]], "input_dtypes": ["BFloat16"],
                "output_sizes": [[2048, 1, 64]], "output_dtypes": ["BFloat16"],
                "state": "completed" if finished else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": created + 10**6 if finished else None,
                "retired": finished, "timeout_ms": TIMEOUT * 1000, "is_p2p": transfer,
            })  # fmt: skip
        # Classic NCCL lists a group once it has been used.
        listed = [g for n, g in enumerate(groups) if str(n) in status or not classic]
        config = {
            self._numbers[g]: {"name": self._numbers[g], "desc": _kind(g), "ranks": self._listed[g]}
            for g in listed
        }
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}


def as_json(record):
    """It has no stacks, its keys are sorted, and its status is text."""
    entries = [{k: v for k, v in each.items() if k != "frames"} for each in record["entries"]]
    status = {
        key: {name: str(number) for name, number in each.items()}
        for key, each in record["pg_status"].items()
    }
    whole = record | {"pg_status": status, "entries": entries}
    kept = {key: value for key, value in whole.items() if value != []}
    return json.dumps(kept, sort_keys=True, separators=(",", ":")).encode()


def _kind(group):
    return group.rstrip("0123456789.")


def _status():
    return {f"last_{what}_collective": -1 for what in ("enqueued", "started", "completed")}


def _frame(file, line, function):
    return {"name": function, "filename": file, "line": line}

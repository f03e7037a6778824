"""A backend for CPU tensors that behaves as NCCL does.

A call returns once it is queued, `wait()` does not block, and only the result future tells of the
end. One thread stands for the GPU's stream and runs the calls in order, over Gloo.

With `classic`, it is also like ProcessGroupNCCL: a synchronous or coalesced call returns no Work,
and the flight recorder's status says what has been enqueued, started and completed.
"""

import json
import queue
import threading
import time

import torch
import torch.distributed as dist

c10d = torch._C._distributed_c10d
stream = queue.Queue()
backends, entries = [], []


def run_stream():
    while True:
        stream.get()()
        stream.task_done()


def synchronize(tensor):
    """As `.item()` does on a GPU: spin until the stream has caught up."""
    while stream.unfinished_tasks or not tensor.item(): pass  # fmt: skip  # noqa: E701
    return tensor


class Work(dist.Work):
    def __init__(self):
        super().__init__()
        self.ended = torch.futures.Future()

    def wait(self, timeout=None):
        return True

    def is_completed(self):
        raise AssertionError("this queries a CUDA event, which can break a graph capture")

    def get_future(self):
        (queued := torch.futures.Future()).set_result([])
        return queued

    def get_future_result(self):
        return self.ended


class Backend(c10d.Backend):
    classic = False
    supports_coalescing = True

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.status = {"enqueued": -1, "started": -1, "completed": -1}
        self.seq, self.transfers, self.batch, self.number = 0, 0, None, len(backends)
        if self.classic:
            self.uid = self.number
        backends.append(self)

    def getBackendName(self):
        return "nccl" if self.classic else "nccl2"

    def _get_sequence_number_for_group(self):
        return self.seq

    def allreduce(self, tensors, opts):
        work = self._call("all_reduce", lambda: self.gloo.allreduce(tensors))
        return None if self.classic and not opts.asyncOp else work

    def send(self, tensors, peer, tag):
        return self._call("send", lambda: self.gloo.send(tensors, peer, tag))

    def recv(self, tensors, peer, tag):
        return self._call("recv", lambda: self.gloo.recv(tensors, peer, tag))

    def start_coalescing(self):
        self.batch = []

    def end_coalescing(self):
        starts, self.batch = self.batch, None
        return self._enqueue("coalesced", starts)

    def _call(self, name, start):
        if self.batch is None:
            return self._enqueue(name, [start])
        self.batch.append(start)
        return None if self.classic else Work()  # this one never ends

    def _enqueue(self, name, starts):
        work = Work()
        self.seq += name == "all_reduce"
        self.transfers += name != "all_reduce"
        seq = self.status["enqueued"] = self.seq if name == "all_reduce" else self.transfers

        def run():
            self.status["started"] = seq
            for each in [start() for start in starts]:
                each.wait()
            starts.clear()
            self.status["completed"] = seq
            entry = {"record_id": len(entries), "profiling_name": f"nccl:{name}", "duration_ms": 40}
            entries.append(entry | {"process_group": [str(self.number), ""]})
            work.ended.set_result(0)

        stream.put(run)
        return work


def block_stream(seconds):
    """A kernel that does not end."""
    stream.put(lambda: time.sleep(seconds))


def init(classic):
    def dump(include_collectives=True, *_):
        status = {
            str(each.number): {f"last_{name}_collective": str(n) for name, n in each.status.items()}
            for each in backends
        }
        return json.dumps({"pg_status": status, "entries": entries * include_collectives})

    Backend.classic = classic
    setattr(c10d, "_dump_nccl_trace_json" if classic else "_dump_fr_trace_json", dump)
    threading.Thread(target=run_stream, daemon=True).start()
    dist.Backend.register_backend("nccl_like", Backend, devices=["cpu"])
    dist.init_process_group("nccl_like")

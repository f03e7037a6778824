"""The jobs of `benchmarks.stragglers`. Their work is sleep, so that many can run side by side.

It reads one plan a line, forks that job's ranks from this process, in which torch is loaded
already, and prints their process ids.
"""

import gc
import json
import os
import random
import signal
import sys
import time
import traceback
from types import SimpleNamespace

import torch
import torch._dynamo  # an optimizer would import it in every rank
import torch.distributed as dist

import exporter


class Garbage:
    """A cycle that takes as long to collect as a large heap would, without using a core."""

    def __init__(self, seconds):
        self.seconds, self.cycle = seconds, self

    def __del__(self):
        time.sleep(self.seconds)


class Rank(torch.utils.data.Dataset):
    def __init__(self, plan, rank):
        self.plan, self.rank, self.step = plan, rank, 0
        self.chance = random.Random(f"{plan.seed} {rank}")
        self.device = torch.device("cuda", rank) if plan.backend == "nccl" else torch.device("cpu")
        if plan.backend == "nccl":
            torch.cuda.set_device(self.device)
        dist.init_process_group(plan.backend)
        self.model = torch.nn.Linear(8, 8, device=self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)
        self.x = torch.ones(8, device=self.device)
        if plan.layout == "data":
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        else:  # ranks 0 and 1 are one replica, and 2 and 3 the other
            pairs = [dist.new_group(each) for each in ([0, 1], [2, 3], [0, 2], [1, 3])]
            self.replica, self.twins = pairs[rank // 2], pairs[2 + rank % 2]

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.delay("loader"))
        return torch.ones(8)

    def delay(self, fault):
        """On average, the plan's share of a healthy step."""
        plan, culprit = self.plan, self.plan.culprit
        if plan.fault != fault or self.step < plan.onset or self.step % plan.every:
            return 0.0
        if plan.moves:
            culprit = random.Random(f"{plan.seed} {self.step}").randrange(plan.ranks)
        return plan.slowdown * plan.step_seconds * plan.every * (self.rank == culprit)

    def compute(self, share):
        seconds = share * self.plan.step_seconds * self.batch_size
        if self.plan.backend == "nccl":
            torch.cuda._sleep(int(1e9 * seconds))
        else:
            time.sleep(seconds)

    def suffer(self):
        if seconds := self.delay("function"):
            time.sleep(seconds)  # the slow line
        if seconds := self.delay("gc"):
            Garbage(seconds)
            gc.collect()
        if seconds := self.delay("gpu"):
            torch.cuda._sleep(int(1e9 * seconds))

    def data(self, batch):
        self.suffer()
        self.compute(1)
        self.model(batch).sum().backward()

    def tensor(self, batch):
        self.suffer()
        for _ in range(2):
            self.compute(0.5)
            dist.all_reduce(self.x, group=self.replica)
        dist.all_reduce(self.x, group=self.twins)

    def pipeline(self, batch):
        """The second stage has twice the work of the first."""
        if self.rank % 2 == 0:
            self.suffer()
            self.compute(1 / 3)
            dist.send(self.x, self.rank + 1, self.replica)
            dist.recv(self.x, self.rank + 1, self.replica)
        else:
            dist.recv(self.x, self.rank - 1, self.replica)
            self.x[0].item()  # or a delay of its host would hide behind the first stage
            self.suffer()
            self.compute(2 / 3)
            dist.send(self.x, self.rank - 1, self.replica)
        dist.all_reduce(self.x, group=self.twins)

    def pause(self):
        plan = self.plan
        if self.step % plan.evaluate_every == 0 and (self.rank == 0 or plan.all_evaluate):
            if plan.calls_eval:
                self.model.eval()
            time.sleep(plan.pause_steps * plan.step_seconds * self.chance.uniform(0.8, 1.2))
            self.model.train()
        if self.step % plan.save_every == 0 and self.rank == 0:
            torch.save(SlowToSave(plan.pause_steps * plan.step_seconds), os.devnull)

    def train(self):
        for batch in torch.utils.data.DataLoader(self):
            self.batch_size = 1 + self.plan.unevenness * self.chance.uniform(-1, 1)
            getattr(self, self.plan.layout)(batch.to(self.device))
            self.optimizer.step()
            self.x[0].item()
            self.step += 1
            if self.rank == 0:
                print("step", self.step, time.monotonic(), flush=True)
            self.pause()


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return float, (self.seconds,)


def run_rank(plan, rank):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        log = os.open(plan.log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        os.environ.update(plan.env, RANK=str(rank), WORLD_SIZE=str(plan.ranks))
        exporter.install()
        Rank(plan, rank).train()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    for line in sys.stdin:
        plan = SimpleNamespace(**json.loads(line))
        pids = [os.fork() or run_rank(plan, rank) for rank in range(plan.ranks)]
        print(json.dumps(pids), flush=True)
    gc.unfreeze()


if __name__ == "__main__":
    main()

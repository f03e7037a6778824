"""RL on Ray: two trainers, two rollout engines, a judge that is in no group, and this driver.

Nothing here knows of the exporter. After a healthy round, the first argument says what goes wrong.
"""

import os
import sys
import threading
import time

import ray
from rl import own_hook

ROLLOUT_SECONDS = float(os.environ.get("ROLLOUT_SECONDS", "0"))


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))


class Member:
    def join(self, rank, port, place):
        """`place` is its number in the group that the weights go through, if it is in that."""
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.rank, self.model = rank, torch.nn.Linear(8, 8)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        if place is not None:
            c10d, store = dist.distributed_c10d, dist.FileStore("weights", 3)
            self.weights, _ = c10d._new_process_group_helper(
                3, place, [], "gloo", store, "weights", timeout=dist.default_pg_timeout
            )
            c10d._world.pg_group_ranks[self.weights] = {0: 0, 1: 1, 2: 2}
        return os.environ.get("OWN_HOOK")

    def sync(self):
        import torch.distributed as dist

        dist.broadcast(self.model.weight.detach(), src=0, group=self.weights)  # broadcast


@ray.remote(num_cpus=0)
class Trainer(Member):
    def train(self, blocks=None, alone=False):
        import torch.distributed as dist

        for _ in range(5):
            if self.rank == blocks:
                threading.Event().wait()  # blocked
            if not alone:
                dist.all_reduce(self.model.bias.detach())
            self.optimizer.step()


@ray.remote(num_cpus=0)
class Rollout(Member):
    def generate(self, seconds):
        import torch.distributed as dist

        compute(seconds * self.rank)
        dist.barrier()


@ray.remote(num_cpus=0)
class Judge:
    async def score(self, seconds, blocks=False):
        compute(seconds)
        if blocks:
            threading.Event().wait()  # judge


fault, address = sys.argv[1], os.environ.get("RAY_ADDRESS")
own_cluster = {"num_cpus": 0, "object_store_memory": 80 << 20, "include_dashboard": False}
hook = "rl.own_hook.run" if address else own_hook.run  # Ray takes either form
ray.init(runtime_env={"worker_process_setup_hook": hook}, **({} if address else own_cluster))
trainers, rollouts = [[kind.remote() for _ in range(2)] for kind in (Trainer, Rollout)]
judge = Judge.remote()
joined = [each.join.remote(rank, 29501, (0, None)[rank]) for rank, each in enumerate(trainers)]
joined += [each.join.remote(rank, 29502, 1 + rank) for rank, each in enumerate(rollouts)]
assert ray.get(joined) == ["has run"] * 4
ray.get([each.train.remote() for each in trainers])
ray.get([each.generate.remote(ROLLOUT_SECONDS) for each in rollouts])
ray.get(judge.score.remote(ROLLOUT_SECONDS))
ray.get([each.sync.remote() for each in (trainers[0], *rollouts)])
ray.get([each.train.remote() for each in trainers])
print("a healthy round is over", flush=True)
calls = []
if fault.startswith("blocked"):
    calls = [each.train.remote(blocks=1, alone=fault == "blocked_alone") for each in trainers]
elif fault == "half_broadcast":
    calls = [each.sync.remote() for each in (trainers[0], rollouts[0])]
elif fault == "never_returns":
    calls = [judge.score.remote(0, blocks=True)]
elif fault == "endless":
    calls = [judge.score.remote(1e9)]
elif fault == "never_scheduled":
    calls = [ray.remote(resources={"missing": 1})(compute).remote(0)]
ray.get(calls)  # driver

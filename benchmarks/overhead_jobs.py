"""The measured side of `overhead.py`: python overhead_jobs.py NAME. Each prints one JSON value."""

import json
import os
import statistics
import sys
import time
import urllib.request

import torch
import torch.distributed as dist

TENSOR = torch.ones(4)
RESIZE_EVERY = 9  # pairs; odd, so that each side goes first after a resize as often as the other


def resident_mib():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") / (1 << 20)


def stolen_seconds():
    """For which a hypervisor has kept the average core from this machine."""
    with open("/proc/stat") as stat:
        return int(stat.readline().split()[8]) / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def timed(action, times):
    start = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - start) / times


def all_reduce():
    dist.all_reduce(TENSOR)


def set_installed(wanted):
    """Switching in one process keeps the machine's drift out of the ratio."""
    import exporter

    if not wanted:
        exporter.uninstall()
        return
    exporter.install(prometheus_port=0)
    cells = exporter._installation.probe.writer.cells
    while cells[exporter.board.WATCHER_BEAT] < 1:  # the watcher's start is not measured here
        time.sleep(0.002)


def keeper():
    """Keeps one watcher running while the measured ranks come and go."""
    import exporter

    exporter.install(prometheus_port=0, idle_limit="1h")
    exporter.step(1)
    print(flush=True)
    sys.stdin.read()


def ddp_steps():
    """With "device", the host mostly waits, as it does for a GPU; with "cpu" it computes."""
    waits = sys.argv[3] == "device"
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(64, 512)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if waits:
            time.sleep(0.09)

    def resize(step_seconds):
        """So that a step takes about 100 ms."""
        nonlocal batch
        rows = torch.tensor(len(batch) * 0.1 / step_seconds)
        dist.broadcast(rows, 0)
        batch = torch.randn(int(rows), 512)
        timed(step, 2)

    for _ in range(0 if waits else 4):
        resize(timed(step, 5))
    pairs = []
    for pair in range(int(sys.argv[2])):
        if not waits and pair and pair % RESIZE_EVERY == 0:  # the host's speed drifts
            resize(statistics.median(bare for bare, _, _ in pairs[-RESIZE_EVERY:]))
        seconds, began, stolen = {}, time.monotonic(), stolen_seconds()
        for installed in (pair % 2 == 0, pair % 2 == 1):
            set_installed(installed)
            dist.barrier()
            timed(step, 2)
            seconds[installed] = timed(step, 10)
        share = (stolen_seconds() - stolen) / (time.monotonic() - began)
        pairs.append([seconds[False], seconds[True], share])
    return pairs if dist.get_rank() == 0 else None


def install():
    os.environ.update(RANK="0", WORLD_SIZE="1")
    one_rank()
    memory, start = resident_mib(), time.perf_counter()
    import exporter

    exporter.install(prometheus_port=0)
    return [time.perf_counter() - start, resident_mib() - memory]


def healthy_rank():
    import exporter

    exporter.install()
    dist.init_process_group("gloo")
    for step in range(1, 100_000):
        all_reduce()
        exporter.step(step)
        time.sleep(0.1)


def exit_time():
    one_rank()
    if sys.argv[2] == "with":
        set_installed(True)
    all_reduce()
    return time.time()


def growth():
    def make_group():
        dist.all_reduce(TENSOR, group=(group := dist.new_group()))
        dist.destroy_process_group(group)

    def sizes():
        from exporter import board, spawn

        key = sys.modules["exporter"]._installation.probe.link.key
        port = spawn.ask(board.socket_address(key), spawn.STATUS, 5)["port"]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            series = sum(line.startswith(b"pytorch") for line in reply)
        with open(f"/proc/{cells[board.WATCHER_PID]}/statm") as statm:
            watcher = int(statm.read().split()[1]) / 256
        return [round(resident_mib(), 2), round(watcher, 2), len(os.listdir("/dev/fd")), series]

    one_rank()
    set_installed(True)
    cells, found = sys.modules["exporter"]._installation.probe.writer.cells, {}
    for name, action, times in (("collectives", all_reduce, 10**6), ("groups", make_group, 1000)):
        timed(action, times)  # the ring and the heap fill once
        time.sleep(3)
        before = sizes()
        timed(action, times)
        time.sleep(3)
        found[name] = [before, sizes()]
    set_installed(False)  # torch itself keeps a little of every group
    before = resident_mib()
    timed(make_group, 1000)
    found["groups without us"] = [[round(before, 2)], [round(resident_mib(), 2)]]
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    if (result := globals()[sys.argv[1]]()) is not None:
        print(json.dumps(result), flush=True)

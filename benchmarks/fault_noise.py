"""What goes on beside the training thread in the jobs of `faults.py`, and the services they use."""

import contextlib
import hashlib
import json
import multiprocessing
import socket
import tempfile
import threading
import time

import torch
import torch.distributed as dist

ON_ONE_RANK = ("sampler", "logger", "uploader", "dead_thread")
ON_ALL_RANKS = ("heartbeat", "overlap")


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        hashlib.sha256(json.dumps(list(range(500))).encode()).hexdigest()


def in_thread(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def in_child(target, *arguments):
    multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True).start()


def service(answer):
    """The address of a server that passes each connection to `answer`."""

    def serve():
        while True:
            with server.accept()[0] as client, contextlib.suppress(OSError):
                answer(client)

    server = socket.create_server(("127.0.0.1", 0))
    in_thread(serve)
    return server.getsockname()


def drain(link):
    while link.recv(1 << 20):
        pass


def sample_metrics(period):
    while True:
        compute(period / 8)
        time.sleep(period)


def write_log(period):
    with tempfile.TemporaryFile(buffering=0) as log:
        while True:
            log.seek(0)
            log.write(bytes(int(200_000 * period)))
            compute(period / 12)
            time.sleep(period)


def upload(period):
    address = service(drain)
    while True:
        with socket.create_connection(address) as link:
            link.sendall(bytes(int(300_000 * period)))
        time.sleep(period)


def vote_on_stopping(group, period):
    while True:
        dist.all_reduce(torch.zeros(1), group=group)
        time.sleep(period)


def start(plan, rank):
    """All but `overlap`, which is part of a step."""
    for kind, (on_rank, period) in plan["noise"].items():
        if kind == "heartbeat":
            in_thread(vote_on_stopping, dist.new_group(backend="gloo"), period)
        elif on_rank != rank:
            continue
        elif kind == "sampler":
            in_thread(sample_metrics, period)
        elif kind == "logger":
            in_child(write_log, period)
        elif kind == "uploader":
            in_thread(upload, period)
        elif kind == "dead_thread":
            in_thread(int, "a setting that is no number")

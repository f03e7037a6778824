"""A rank that ends is never lost, however its end falls among the watcher's threads."""

import os
import socket
import subprocess
import sys
import threading

import pytest

from exporter import board, spawn
from exporter.settings import load
from exporter.watcher import procfs
from exporter.watcher.core import Watcher
from exporter.watcher.reception import Reception
from tests.support.job import ROOT
from tests.support.waiting import wait_for

RANK = "import exporter; exporter.install(); exporter.step(1); print(flush=True); input()"


class Node:
    """Real ranks, and a watcher whose ticks the test makes."""

    def __init__(self):
        self.key, self.processes = os.urandom(8).hex(), []
        self.listener = spawn.claim(self.key)
        self.watcher = Watcher(self.key, load({}, {}))
        self.reception = None

    def start_rank(self, number):
        """Returns once it has handed over its board."""
        env = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_PORT": "1", "PYTHONPATH": str(ROOT)}
        env |= {"TORCHELASTIC_RUN_ID": "job", "_HANG_EXPORTER_WATCHER": self.key}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", RANK], env=os.environ | env, **pipes)
        self.processes.append(process)
        assert process.stdout.readline() == b"\n"
        return process

    def open(self):
        self.reception = Reception(self.listener, self.watcher)

    def admits(self, process):
        wait_for(lambda: process.pid in self.watcher.roster.trackers, "the rank to be admitted")
        return self.watcher.roster.trackers[process.pid]

    def tick(self):
        with self.watcher.lock:
            self.watcher.tick()
        return {rank.rank: (rank.state == "dead", rank.ending) for rank in self.watcher.ranks()}


@pytest.fixture
def node():
    node = Node()
    yield node
    for process in node.processes:
        end(process)
    (node.reception or node.listener).close()


def end(process):
    process.kill()
    process.communicate()


@pytest.mark.parametrize("held_at", ["_accept_one", "_serve"])
def test_a_rank_that_died_before_the_watcher_was_up_waits_for_its_peer(node, monkeypatch, held_at):
    end(dead := node.start_rank(1))
    live = node.start_rank(0)
    original, turns = getattr(Reception, held_at), threading.Semaphore(1)

    def one_at_a_time(*args):
        if args[2:] == (live.pid,) or (held_at == "_accept_one" and not turns.acquire(False)):
            go_on.wait(60)
        original(*args)

    go_on = threading.Event()
    monkeypatch.setattr(Reception, held_at, one_at_a_time)
    node.open()
    node.admits(dead)
    node.tick()
    node.tick()
    go_on.set()
    node.admits(live)
    assert node.tick() == {0: (False, True), 1: (True, True)}


def test_a_rank_that_dies_while_it_is_looked_at_is_dead_and_has_not_left(node, monkeypatch):
    node.open()
    live, dying = node.start_rank(0), node.start_rank(1)
    node.admits(live)
    tracker, original = node.admits(dying), procfs.process

    def read_then_die(pid, thread=None):
        seen = original(pid, thread)
        if pid == dying.pid and dying.returncode is None:
            end(dying)
            wait_for(lambda: tracker.disconnected, "its connection to end")
        return seen

    monkeypatch.setattr(procfs, "process", read_then_die)
    wait_for(lambda: node.tick() and dying.returncode, "a look at the rank")
    assert node.tick() == {0: (False, True), 1: (True, True)}


def test_a_caller_that_says_nothing_does_not_keep_an_ended_job(node):
    node.open()
    node.admits(rank := node.start_rank(0))
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(board.socket_address(node.key))
        end(rank)
        wait_for(lambda: not node.tick(), "the job to be forgotten")
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):  # it has not been turned away yet
            silent.recv(1)

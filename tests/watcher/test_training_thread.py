"""A rank is judged by its training thread, and by what that thread waits for.

The ranks here are alone and have no torch, so that each kind of wait costs little to test.
"""

import re
import socket
import textwrap

import pytest

from tests.support.job import Job

LIMITS = {"HANG_EXPORTER_IDLE_LIMIT": "3", "HANG_EXPORTER_REMOTE_LIMIT": "6"}
START = """
import asyncio, multiprocessing, os, select, socket, subprocess, sys, threading, time
from concurrent import futures
import exporter
exporter.install()

def work(share=lambda: 0.15):
    while True:
        end = time.thread_time() + 0.1 * share()
        while time.thread_time() < end:
            pass
        time.sleep(0.1)

def train():
    for step in range(80):
        exporter.step(step)
        time.sleep(0.05)

def in_thread(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, name="helper", daemon=True)
    thread.start()
    return thread

def run(coroutine):
    return asyncio.new_event_loop().run_until_complete(coroutine)
"""


def job_of(folder, *lines, env=LIMITS):
    return Job(folder, "\n".join([START, *map(textwrap.dedent, lines)]), 1, "python", env)


def slow_rank(job):
    """The rank once it has made no progress for twice the idle limit, with no incident."""
    job.until(lambda: job.by_rank("pytorch_rank_stalled_seconds").get(0, 0) > 6, "a long pause")
    assert not job.incidents()

    def busy_rank():
        (rank,) = job.command_json("status")["jobs"][0]["ranks"]
        return rank["state"] == "busy" and rank

    return job.until(busy_rank, "the rank to be busy", 20)


@pytest.mark.parametrize(
    ("start", "wait", "worker"),
    [
        ("helper = in_thread(work)", "helper.join()", "thread helper"),
        ("task = futures.ThreadPoolExecutor(2, 'saver').submit(work)", "task.result()", "saver_0"),
        ("task = futures.ProcessPoolExecutor(1).submit(work)", "futures.wait([task])", "child"),
        ("task = multiprocessing.Pool(1).apply_async(work)", "task.get()", "child"),
        ("(child := multiprocessing.Process(target=work)).start()", "child.join()", "child"),
        (
            "task = futures.ThreadPoolExecutor(1, 'tool').submit(work)",
            "async def call(): await asyncio.wrap_future(task)\nrun(call())",
            "tool_0",
        ),
    ],
    ids=["join", "future", "process_pool", "pool", "child", "executor_of_a_loop"],
)
def test_a_worker_that_the_wait_shows_counts_though_it_worked_all_along(
    tmp_path, start, wait, worker
):
    with job_of(tmp_path, start, "train()", wait) as job:
        assert worker in slow_rank(job)["worker"]


@pytest.mark.parametrize(
    "start",
    [
        "in_thread(work)",
        "multiprocessing.Process(target=work, daemon=True).start()",
        "futures.ThreadPoolExecutor(1).submit(work)",
    ],
    ids=["thread", "child", "pool"],
)
def test_work_that_went_on_all_along_does_not_hide_a_lost_lock(tmp_path, start):
    with job_of(tmp_path, start, "train()", "threading.Event().wait()  # culprit") as job:
        (rank,) = job.incident()["ranks"]
        assert (rank["state"], rank["site"]) == ("idle", job.line_of("culprit"))


def test_work_that_rises_counts_though_the_wait_shows_no_worker(tmp_path):
    start = "share = 0.05\nin_thread(work, lambda: share)"
    with job_of(tmp_path, start, "train()", "share = 1\nthreading.Event().wait()") as job:
        assert slow_rank(job)["worker"] == "its thread helper"


def test_waiting_for_one_pool_does_not_count_the_work_of_another(tmp_path):
    start = "futures.ThreadPoolExecutor(1).submit(work)\ntrain()"
    stuck = "task = futures.ThreadPoolExecutor(1).submit(threading.Event().wait)"
    with job_of(tmp_path, start, stuck, "list(futures.as_completed([task]))") as job:
        assert job.incident()["ranks"][0]["state"] == "idle"


def test_a_service_that_answers_each_poll_on_one_connection_is_no_hang(tmp_path):
    script = """
        def echo(link):
            while True:
                link.sendall(link.recv(100))

        server = socket.create_server(("127.0.0.1", 0))
        link = socket.create_connection(server.getsockname())
        in_thread(echo, server.accept()[0])
        train()
        while True:
            link.sendall(b"are you done?")
            link.recv(100)
            time.sleep(0.5)
    """
    with job_of(tmp_path, script) as job:
        assert slow_rank(job)["worker"] == "its training thread"


ASK = "socket.create_connection(ADDRESS{}).recv(1)"


@pytest.mark.parametrize(
    "wait",
    [
        ASK.format(""),
        ASK.format(", timeout=600"),
        "select.select([socket.create_connection(ADDRESS)], [], [])",
        "async def ask():\n  ends = await asyncio.open_connection(*ADDRESS)\n  await ends[0].read()"
        "\nrun(ask())",
        f"futures.ThreadPoolExecutor(1).submit(lambda: {ASK.format('')}).result()",
        f"subprocess.run([sys.executable, '-S', '-c', 'import socket; {ASK.format('')}'])",
    ],
    ids=["recv", "poll", "select", "asyncio", "worker_thread", "child"],
)
def test_a_silent_service_is_named_and_is_a_hang_at_the_remote_limit(tmp_path, wait):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        wait = wait.replace("ADDRESS", f'("127.0.0.1", {port})')
        with job_of(tmp_path, "exporter.step(1)", wait) as job:
            (rank,) = job.incident()["ranks"]
            assert (rank["state"], rank["waits_for"]) == ("idle", f"a reply from 127.0.0.1:{port}")
            assert rank["quiet"] >= rank["idle_limit"] == 6
            job.printed("HANG")
            assert re.search(rf"not hung so far: .* 127.0.0.1:{port}(?s:.*)HANG", job.output())


def test_an_uninterruptible_wait_is_a_hang_at_the_remote_limit(tmp_path):
    """The parent of a vfork cannot be interrupted until its child, which opens a FIFO, goes on."""
    wait = """
        os.mkfifo("fifo")
        os.posix_spawn("/bin/true", ["true"], os.environ, file_actions=[(0, 9, "fifo", 0, 0)])
    """
    with job_of(tmp_path, "exporter.step(1)", "time.sleep(1)", wait) as job:
        (rank,) = job.incident()["ranks"]
        assert (rank["waits_for"], rank["idle_limit"]) == ("uninterruptible I/O", 6)


LOST = """
    async def call_tool(lost):
        if lost:
            await asyncio.Event().wait()  # culprit

    async def beat():
        while True:
            await asyncio.sleep(0.1)

    async def main():
        beating = asyncio.create_task(beat())
        (kept := {asyncio.create_task(asyncio.Event().wait()) for _ in range(9)})
        [each.add_done_callback(kept.discard) for each in kept]
"""


@pytest.mark.parametrize(
    "wait",
    [
        "(ends := socket.socketpair())[0].recv(1)  # culprit",
        "os.read(os.pipe()[0], 1)  # culprit",
        f"{LOST}        await asyncio.wait_for(call_tool(True), 600)\n    asyncio.run(main())",
        f"{LOST}        await asyncio.wait([asyncio.create_task(call_tool(n)) for n in (0, 1)])\n"
        "    asyncio.run(main())",
        f"{LOST}        await call_tool(True)\n    loop = asyncio.new_event_loop()\n"
        "    in_thread(loop.run_forever)\n"
        "    asyncio.run_coroutine_threadsafe(main(), loop).result()",
    ],
    ids=["unix_socket", "pipe", "wait_for", "wait", "loop_on_a_thread"],
)
def test_a_wait_inside_the_job_keeps_the_idle_limit_and_has_its_own_line(tmp_path, wait):
    with job_of(tmp_path, "exporter.step(1)", wait) as job:
        (rank,) = job.incident()["ranks"]
        assert (rank["waits_for"], rank["idle_limit"]) == ("", 3)
        assert rank["site"] == job.line_of("culprit")


def test_a_limit_that_is_off_is_never_reached(tmp_path):
    env = {"HANG_EXPORTER_IDLE_LIMIT": "off", "HANG_EXPORTER_BUSY_LIMIT": " OFF"}
    with job_of(tmp_path, "exporter.step(1)", "time.sleep(600)", env=env) as job:
        job.until(lambda: job.by_rank("pytorch_rank_quiet_seconds").get(0, 0) > 3, "a pause")
        assert job.by_rank("pytorch_rank_idle_limit_seconds") == {0: 1e9}
        assert job.by_rank("pytorch_rank_busy_limit_seconds") == {0: 1e9}
        assert not job.incidents()

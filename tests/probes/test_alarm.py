"""The timer that wakes the probes' thread."""

import os
import time

import pytest

from exporter.probes.alarm import Alarm


def test_an_alarm_rings_once():
    alarm = Alarm()
    alarm.open()
    alarm.set(0.001)
    began = time.monotonic()
    alarm.wait(60)
    rang = time.monotonic()
    alarm.wait(0.05)
    assert rang - began < 60
    assert time.monotonic() - rang >= 0.05
    alarm.close()


@pytest.mark.parametrize("waits", [0, 2])
def test_an_alarm_leaves_alone_a_file_that_has_taken_its_descriptor(tmp_path, waits):
    (path := tmp_path / "data").write_bytes(b"the job's own")
    alarm = Alarm()
    alarm.open()
    taken = alarm._descriptor
    with open(path, "rb") as file:
        os.dup2(file.fileno(), taken)
    began = time.monotonic()
    for _ in range(waits):
        alarm.wait(0.05)
    assert time.monotonic() - began >= 0.05 * (waits - 1)  # it does not spin
    alarm.close()
    assert os.read(taken, 100) == b"the job's own"
    os.close(taken)

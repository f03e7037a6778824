"""A script that calls `install()` learns if nothing comes of it."""

import pytest

from tests.support.job import PATIENT, Job

NOTICE = "neither joined a process group nor made a step"
STARTS_A_CHILD = """
    import multiprocessing, exporter
    exporter.install()

    def work():
        {}

    if __name__ == "__main__":
        child = multiprocessing.get_context("{}").Process(target=work)
        child.start()
        child.join()
"""


def notices(folder, script, **options):
    with Job(folder, script, 1, "python", PATIENT, **{"wrapped": False} | options) as job:
        assert job.wait() == 0
        assert job.output().count("[hang-exporter]") == job.output().count(NOTICE)
        return job.output().count(NOTICE)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(("work", "expected"), [("pass", 1), ("exporter.step(1)", 0)])
def test_it_is_told_once_unless_a_child_becomes_a_rank(tmp_path, method, work, expected):
    assert notices(tmp_path, STARTS_A_CHILD.format(work, method)) == expected


@pytest.mark.parametrize("last", ["exporter.step(1)", "exporter.uninstall()"])
def test_a_rank_and_a_script_that_has_uninstalled_are_not_told(tmp_path, last):
    assert notices(tmp_path, f"import exporter\nexporter.install()\n{last}") == 0


def test_a_script_that_does_not_know_of_us_is_not_told(tmp_path):
    assert notices(tmp_path, "import torch\n", wrapped=True) == 0


def test_a_script_that_goes_on_is_told_at_the_start_up_limit_and_not_again(tmp_path):
    script = """
        import exporter, gate
        exporter.install(startup_limit=0.5)
        exporter.install()
        gate.wait()
    """
    with Job(tmp_path, script, 1, "python", wrapped=False) as job:
        job.printed(NOTICE)
        job.release()
        assert job.wait() == 0
        assert job.output().count("[hang-exporter]") == 1

"""The dashboards of a real hung job, drawn by Perses in a browser: `make test-dashboards`."""

from pathlib import Path

import pytest

from tests.dashboards import perses
from tests.support import grafana
from tests.support.browser import Browser
from tests.support.job import JOBS, Job
from tests.support.servers import Prometheus
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

PANELS = """Object.fromEntries([...document.querySelectorAll('[data-testid=panel]')].map(panel => [
    panel.querySelector('header').innerText.trim(),
    panel.querySelector('figure').innerText + (panel.querySelector('canvas') ? '<drawn>' : ''),
]))"""
FAILED = "queries.getQueryCache().getAll().filter(q => q.state.error).map(q => `${q.state.error}`)"


def draw(browser, prometheus, folder, name, **chosen):
    """Each panel's text by its title. The picture stays in `folder`, for a person to look at."""
    board = grafana.load(name)
    rows = max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in board["panels"])
    perses.write_page(folder / f"{name}.html", name, prometheus, 90, **chosen)
    browser.open(folder / f"{name}.html", 1400, height=200 + 42 * rows)

    def settled():
        busy = browser.evaluate("queries.isFetching()") or browser.all(".MuiSkeleton-root")
        return not busy and len(browser.evaluate(PANELS)) == len(grafana.panels(board))

    try:
        wait_for(settled, lambda: browser.evaluate("document.body.innerText"), 120, 1)
    finally:
        browser.screenshot_of_window(folder / f"{name}.png")
    assert browser.evaluate(FAILED) == browser.all("[role=alert]") == []
    panels = browser.evaluate(PANELS)
    assert panels.keys() == {panel["title"] for panel in grafana.panels(board)}
    return panels


def test_each_dashboard_shows_the_hang(tmp_path):
    script, env = JOBS / "rank_1_hangs_on_cue.py", {"SLURM_JOB_ID": "4711"}
    with (
        Job(tmp_path / "job", script, 4, "plain", env) as job,
        Prometheus(tmp_path, [job.port]) as prometheus,
        Browser(tmp_path / "browser") as browser,
    ):
        job.until(lambda: prometheus.query("changes(hang:job:step[5m]) > 45"), "some steps", 300)
        job.release()
        job.until(lambda: prometheus.query("hang:job:hung > 25"), "the page", 120)

        board = draw(browser, prometheus, tmp_path, "job")
        assert Path(job.line_of("stuck")).name in board["Culprits"]
        assert "all_reduce" in board["Where ranks wait"]
        for state in ("running", "waiting", "idle"):
            assert state in board["Ranks by state"]
        assert [title for title, text in board.items() if "No data" in text] == []

        fleet = draw(browser, prometheus, tmp_path, "fleet")
        assert {"slurm-4711", "absent", "4"} <= set(fleet["Hung now"].split())
        assert "TrainingHung" in fleet["Alerts"]

        rank = draw(browser, prometheus, tmp_path, "rank", rank="1")
        assert job.line_of("stuck") in rank["Stack dumps"]

        minutes = 'count_over_time(hang:job:lost_gpus{cause="hang"}[5m]) > 1'
        job.until(lambda: prometheus.query(minutes), "two minutes' cost", 180)
        goodput = draw(browser, prometheus, tmp_path, "goodput")
        assert "slurm-4711" in goodput["GPU hours lost by job"]
        assert [title for title, text in goodput.items() if "No data" in text] == []

"""Every story at once and in real time, scraped by each real engine, through real Alertmanagers."""

import contextlib
import re
import time

import pytest

from tests.rules.test_rules_stories import HANGS, HEALTHY, WAITS, Page, apart
from tests.support.servers import Alertmanager
from tests.support.simulated_nodes import targets_of
from tests.support.timelines import FAULT, spell
from tests.support.victoria import ENGINES, engine
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

START, WITHIN = FAULT - 60, 180
QUICK = {"idle_limit": 5}
STORIES = HANGS | {
    "hangs_as_it_starts": (
        apart(WAITS, spell("idle"), start=FAULT, facts=QUICK),
        Page("absent", [1], FAULT + 5),
    )
}
del STORIES["reports_in_bursts"]  # each report is 2 minutes late, which is no 5 s interval
JOBS = {name: nodes for name, (nodes, _) in STORIES.items()} | HEALTHY
REPEATED = ("idle", "mismatch", "restarts", "node_goes_silent", "old_attempt_died", "shrinks")
REPEATED += ("monitoring_outage", "busy_node_misses_scrapes", "vanishes_in_a_checkpoint")


def said(page):
    summary = re.sub(r"No progress for [^.]*", "", page["annotations"]["summary"])
    labels = {k: v for k, v in page["labels"].items() if k != "alertgroup"}  # vmalert's own
    return labels, page["annotations"] | {"summary": summary}


def test_each_engine_gives_the_same_pages_within_three_minutes(tmp_path):
    stories = {run: run for run in JOBS} | {f"{name}-repeated": name for name in REPEATED}
    epoch = time.time() - START
    jobs = {run: JOBS[name] for run, name in stories.items()}
    end = epoch + max(page.due for _, page in STORIES.values()) + WITHIN
    with contextlib.ExitStack() as stack:
        targets = targets_of(jobs, epoch, stories.keys() - JOBS.keys())
        stack.callback(targets.close)
        pagers = {name: stack.enter_context(Alertmanager(tmp_path)) for name in ENGINES}
        servers = [
            stack.enter_context(engine(name, tmp_path, targets.groups, pager, 5))
            for name, pager in pagers.items()
        ]
        wait_for(lambda: time.time() > end, "the last story to end", 900, 5)
        problems = [line for server in servers for line in server.rule_errors()[:3]]

    for run, name in stories.items():
        want = STORIES[name][1] if name in STORIES else None
        pages = {
            each: [page for page in pager.pages() if page["labels"]["run"] == run]
            for each, pager in pagers.items()
        }
        for each, got in pages.items():
            if len(got) != (want.earlier_pages + 1 if want else 0):
                times = [round(page["received_at"] - epoch) for page in got]
                problems.append(f"{each}, {run}: paged at {times}")
            elif want:
                delay = got[-1]["received_at"] - epoch - want.due
                print(f"{each}, {run}: {delay:.0f} s")
                culprits = ", ".join(str(n) if n != "" else "unknown" for n in want.ranks)
                right = (want.cause, "none" if want.cause == "transport" else culprits)
                found = tuple(map(got[-1]["annotations"].get, ("cause", "culprits")))
                same = [*map(said, got)] == [*map(said, pages[ENGINES[0]])]
                if not (0 <= delay <= WITHIN and found == right and same):
                    problems.append(f"{each}, {run}: after {delay:.0f} s, {said(got[-1])}")
    assert not problems, "\n".join(problems)

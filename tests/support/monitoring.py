"""A Prometheus with the shipped rules, and an Alertmanager behind it."""

import contextlib
import time

from tests.support.servers import Alertmanager, Prometheus
from tests.support.waiting import wait_for


class Monitoring(contextlib.ExitStack):
    """Prometheus finds its targets and Alertmanager 5 s after it starts, while the job starts."""

    def __init__(self, folder, *targets, version=2):
        super().__init__()
        self.pager = Alertmanager(folder)
        self.prometheus = Prometheus(folder, targets, self.pager, version=version)

    def __enter__(self):
        with contextlib.ExitStack() as servers:
            servers.enter_context(self.pager)
            servers.enter_context(self.prometheus)
            self.push(servers.pop_all())
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        assert not self.prometheus.rule_errors()

    def until(self, expression, timeout=120):
        return wait_for(lambda: self.prometheus.query(expression), expression, timeout, 0.25)

    def has_seen(self, ranks):
        """Silence proves something only if the rules saw the whole job."""
        self.until(
            f"count(count by (rank) (count_over_time(hang:rank:quiet_seconds[1h]))) == {ranks}"
        )

    def evaluates_for(self, seconds):
        self.until(f"timestamp(hang:engine:clock) > {time.time() + seconds}")

    def page(self, job, count=1):
        """The `count`th page, which must arrive while the job is alive."""
        page = job.until(lambda: self.pager.pages()[count - 1 :], f"page {count}", 180)[0]
        assert job.alive
        return page

    def pages_in_all(self):
        """After long enough for Alertmanager to send whatever else has fired."""
        self.evaluates_for(6)
        return len(self.pager.pages())

    def resolution(self):
        return wait_for(lambda: self.pager.pages("resolved"), "the resolution", 120)[0]

    def never_paged(self):
        """Once the job has gone, and the rules have seen that."""
        self.until("absent(hang:state:ranks)")
        self.prometheus.wait_until_connected()
        self.evaluates_for(2)
        return not self.pager.notifications() and "TrainingHung" not in self.prometheus.ever_fired()

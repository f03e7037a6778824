"""VictoriaMetrics and vmalert with the shipped rules, and default flags but for the interval."""

import contextlib

from tests.support.servers import ROOT, Prometheus, Server, program

ENGINES = ("prometheus2", "prometheus3", "vmalert", "vmalert-current")


class VictoriaMetrics(Server):
    """`suffix` is empty for Debian's build, or `-current`."""

    def __init__(self, folder, suffix, groups, interval):
        super().__init__(folder)
        scrape = {"job_name": "hang-exporter", "honor_labels": True, "static_configs": groups}
        config = {"global": {"scrape_interval": f"{interval:g}s"}, "scrape_configs": [scrape]}
        self.ready_url = f"{self.url}/health"
        self.command = [
            program(f"victoria-metrics{suffix}"),
            f"-storageDataPath={self.folder / 'data'}",
            f"-httpListenAddr={self.address}",
            f"-promscrape.config={self.write_config(config)}",
        ]


class Vmalert(Server):
    def __init__(self, folder, suffix, store, alertmanager, interval):
        super().__init__(folder)
        self.ready_url = f"{self.url}/health"
        self.command = [
            program(f"vmalert{suffix}"),
            f"-rule={ROOT / 'rules' / '*.rules.yml'}",
            f"-evaluationInterval={interval:g}s",
            f"-datasource.url={store.url}",
            f"-remoteWrite.url={store.url}",
            f"-notifier.url=http://{alertmanager.address}",
            f"-httpListenAddr={self.address}",
        ]

    def rule_errors(self):
        return [line for line in self.log().splitlines() if "\terror\t" in line]


@contextlib.contextmanager
def engine(name, folder, groups, alertmanager, interval):
    """One of ENGINES, scraping these target groups. What it yields has `rule_errors`."""
    if name.startswith("prometheus"):
        server = Prometheus(folder, (), alertmanager, version=int(name[-1]), interval=interval)
        server.write_targets(groups)
        with server:
            yield server
    else:
        suffix = name.removeprefix("vmalert")
        with (
            VictoriaMetrics(folder, suffix, groups, interval) as store,
            Vmalert(folder, suffix, store, alertmanager, interval) as server,
        ):
            yield server

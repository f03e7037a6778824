"""Settings as command-line flags."""

import argparse
import os

from exporter import settings
from exporter.outputs import otlp_settings
from exporter.settings import SettingError, Settings

_FLAGS = {
    "idle_limit": ("TIME", "how long ranks may be idle, such as 90, 90s, 5m or off"),
    "startup_limit": ("TIME", "the same before the first step (default: 5m)"),
    "remote_limit": ("TIME", "how long a rank may wait for a silent service (default: 5m)"),
    "busy_limit": ("TIME", "how long a busy rank may hold the others up"),
    "dir": ("FOLDER", "where incident files and dumps go"),
    "run": ("NAME", "the job's name: equal on all its nodes, different for two jobs"),
    "dump_interval": ("TIME", "dump all stacks this often"),
    "on_hang": ("ACTION", "report (the default) or terminate"),
    "on_hang_exec": ("COMMAND", "run this once a hang, with the incident file's path"),
    "terminate_after": ("TIME", "how long terminate waits, so that the page can leave"),
    "prometheus_host": ("HOST", "serve /metrics on this address (default: localhost)"),
    "prometheus_port": ("PORT", "and on this port, or the next free one (default: 9464)"),
    "file_sd_dir": ("FOLDER", "announce /metrics to Prometheus's file_sd here"),
    "log_level": ("LEVEL", "of the watcher's own log: debug, info, warning (the default) or error"),
}


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings (each wins over its environment variable)")
    for name, (metavar, help) in _FLAGS.items():
        group.add_argument(_flag(name), dest=name, metavar=metavar, help=help)


def given_settings(options: argparse.Namespace) -> dict[str, object]:
    texts = {name: getattr(options, name) for name in _FLAGS}
    return {
        name: settings.parse(name, text, _flag(name)) or 0
        for name, text in texts.items()
        if text is not None
    }


def settings_from(options: argparse.Namespace, **defaults: float) -> Settings:
    """Unlike in a running trainer, a bad variable is an error here."""
    otlp_settings.load(os.environ, _refuse)
    return settings.load(given_settings(options), os.environ, None, **defaults)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse(problem: str) -> None:
    raise SettingError(problem)

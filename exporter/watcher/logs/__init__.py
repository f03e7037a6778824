"""Steps from a training log: `source` gives text, `lines` cuts it, `reader` finds the steps."""

from exporter.watcher.logs.follow import LogSteps
from exporter.watcher.logs.options import LogOptions

__all__ = ["LogOptions", "LogSteps"]

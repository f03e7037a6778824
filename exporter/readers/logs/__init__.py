"""Steps from a training log: `source` gives text, `lines` cuts it, `reader` finds the steps."""

from exporter.readers.logs.follow import LogSteps
from exporter.readers.logs.options import LogOptions

__all__ = ["LogOptions", "LogSteps"]

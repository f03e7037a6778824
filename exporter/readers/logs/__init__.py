"""Steps from a training log: `source` gives text, `lines` cuts it, `reader` finds the steps."""

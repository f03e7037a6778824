"""Pure functions from rank snapshots to a verdict. No I/O happens here."""

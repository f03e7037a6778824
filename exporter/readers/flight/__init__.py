"""torch's flight-recorder dumps, one file a rank, as snapshots of the ranks."""

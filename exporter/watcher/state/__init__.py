"""From the sources to a snapshot of each rank."""

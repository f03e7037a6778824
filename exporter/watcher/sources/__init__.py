"""One file for each thing that the watcher reads."""

"""What leaves the watcher: metrics, spans, text, files and HTML."""

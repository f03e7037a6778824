"""Where each rank's time goes, and why a job that still steps is slow."""

"""Snapshots on their way to the user's monitoring."""

"""Snapshots and incidents, and their JSON form. It imports nothing else of ours."""

"""Processes that are not ranks, or not yet."""

"""Detect hung PyTorch training."""

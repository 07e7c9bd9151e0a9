"""Checkpoints for runtimes that know nothing of this package."""

from .command import export

__all__ = ["export"]

"""Checkpoints for runtimes that know nothing of this package: a file for each format."""

from ..importing import lazy_names

__getattr__ = lazy_names(__name__, {"export": ".command"})

"""Healing: the cut model learns from its source."""

from .distilling import heal, healed

__all__ = ["heal", "healed"]

"""Healing: the cut model learns from its source."""

from .distilling import heal

__all__ = ["heal"]

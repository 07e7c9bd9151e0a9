"""Healing: the cut model learns from its source, and from the labels."""

from .training import heal

__all__ = ["heal"]

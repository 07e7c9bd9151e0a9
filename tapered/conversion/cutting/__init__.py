"""Giving each layer its new width."""

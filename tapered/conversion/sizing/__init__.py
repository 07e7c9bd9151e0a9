"""Choosing each layer's width."""

"""Fitting the exit lens."""

"""Families that have no file in modeling/: find their parts, write their module, and check it."""

"""Choosing: which units go, given their harms and their prices."""

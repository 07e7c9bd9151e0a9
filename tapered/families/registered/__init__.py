"""Families whose classes a user wrote."""

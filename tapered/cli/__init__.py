"""The command line. It parses and prints, and each command is one call into the library."""

from .running import run

__all__ = ["run"]

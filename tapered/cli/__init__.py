"""The command line. It parses and prints, and each command is one call into the library."""

import sys

from ..importing import lazy_names
from .parser import parse

__getattr__ = lazy_names(__name__, {"run": ".running"})


def main() -> int:
    options = parse(sys.argv[1:])  # before torch loads, which `--help` and a typing error should not wait for
    try:
        from .running import run
    except KeyboardInterrupt:
        return 130
    return run(options)

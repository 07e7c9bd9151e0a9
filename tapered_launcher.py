"""The `tapered` command's entry point.

It stands outside the package because importing that loads torch and transformers, which `--help` should not wait for.
"""

import importlib.util
import runpy
import sys
from pathlib import Path


def main() -> int:
    package = importlib.util.find_spec("tapered")
    assert package is not None and package.origin is not None
    parser = runpy.run_path(str(Path(package.origin).with_name("cli") / "parser.py"))
    options = parser["parse"](sys.argv[1:])
    try:
        from tapered.cli import run
    except KeyboardInterrupt:
        return 130
    return run(options, sys.argv[1:])

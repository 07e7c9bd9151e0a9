"""`python -m tapered`, which is what `accelerate launch -m` and `torchrun -m` start."""

import sys

from .cli import run
from .cli.parser import parse

if __name__ == "__main__":
    sys.exit(run(parse(sys.argv[1:]), sys.argv[1:]))

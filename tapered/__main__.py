"""`python -m tapered`, which is what `accelerate launch -m` and `torchrun -m` start."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())

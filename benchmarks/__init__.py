"""Benchmarks behind the figures in docs/. Run each from the repository's root, as `python -m benchmarks.NAME`."""

"""The GPU check, as `python -m benchmarks.gpu`."""

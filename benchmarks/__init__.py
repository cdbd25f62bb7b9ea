"""Benchmarks. Run them from the recipe's root, as in `python -m benchmarks.step`."""

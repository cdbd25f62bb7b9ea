"""What pretraining learns from real speech: `python -m benchmarks.study --help`."""

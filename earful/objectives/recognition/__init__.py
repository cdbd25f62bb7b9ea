"""The objective of fine-tuning, with its two heads and their greedy searches."""

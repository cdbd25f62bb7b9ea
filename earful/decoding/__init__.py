"""From a fine-tuned checkpoint to words, and their error rate."""

"""A training job, for pretraining or fine-tuning: from flags to a running trainer."""

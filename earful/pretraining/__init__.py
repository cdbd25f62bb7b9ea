"""The pretraining job: from flags to a running trainer."""

"""Manifests, labels, and the plan that turns them into micro-batches."""

"""An experiment folder: checkpoints, metrics and events on disk."""

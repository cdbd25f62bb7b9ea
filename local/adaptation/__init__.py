"""`run.sh --init-from`: adapting a model to a corpus."""

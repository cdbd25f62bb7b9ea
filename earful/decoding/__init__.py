"""From a recogniser's outputs to words: the searches, language models and word times."""

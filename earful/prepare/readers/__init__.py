"""One reader for each kind of source. `sources.py` chooses among them, and each returns a `Corpus`."""

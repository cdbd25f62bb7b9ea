"""Corpora in WebDataset tars, lhotse Shar and Parquet, which are read in place."""

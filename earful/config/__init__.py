"""Flags and presets become one typed run, and names become classes."""

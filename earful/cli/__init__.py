"""The command line: wiring only, one file per command."""

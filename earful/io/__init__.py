"""The rules for all files: whole writes, whose they are, locks, identity and free space."""

"""The rules for all files: atomic writes, ownership, finished steps, locks, identity and free space."""

"""Errors that the command line shows as a message, without a traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """Something the user can put right. The message names the file or flag, and the remedy."""


def some_of(names: Sequence[object], limit: int = 5) -> str:
    """List the first few names, for a message that must stay short."""
    listed = ", ".join(str(name) for name in names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit:,} more"

"""Lines of tab-separated output, in which a user's text stays one cell of text."""

import re

_BREAKS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")
_ACTIVE_IN_SPREADSHEETS = ("=", "+", "-", "@", '"')


def tab_separated(*cells: str) -> str:
    """Without the line's end. Tabs and line ends are spelt \\t and \\n, and a formula gets a ' before it."""
    escaped = (_BREAKS.sub(lambda found: found[0].encode("unicode_escape").decode(), cell) for cell in cells)
    return "\t".join("'" * cell.lstrip().startswith(_ACTIVE_IN_SPREADSHEETS) + cell for cell in escaped)

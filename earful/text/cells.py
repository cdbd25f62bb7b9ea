"""Lines of tab-separated output, in which a user's text stays one cell of text."""

import re

_BREAKS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")
_ACTIVE_IN_SPREADSHEETS = ("=", "+", "-", "@", '"')


def tab_separated(*cells: str) -> str:
    """For programs, without the line's end. Only tabs and line ends change: they are spelt \\t and \\n."""
    return "\t".join(
        _BREAKS.sub(lambda found: found[0].encode("unicode_escape").decode(), cell) for cell in cells
    )


def spreadsheet_row(*cells: str) -> str:
    """The same for a .tsv file, in which a formula gets a ' before it."""
    return tab_separated(*("'" * cell.lstrip().startswith(_ACTIVE_IN_SPREADSHEETS) + cell for cell in cells))

"""The HTML that the page of runs and the page of a corpus share."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

# The folders of an absolute path, in a message. Their names may have spaces. The second form is Windows's.
_FOLDERS = re.compile(
    r"""(?<![^\s'"`(=:])(?:/+(?:(?:(?![,:.] )[^/\n]){0,254}[^/\s'"`(]/+)+|[A-Za-z]:\\(?:[^\\\n]{1,255}\\)*)"""
)


def document(title: str, parts: Iterable[str]) -> str:
    """One file, which needs no other and runs no script."""
    style = Path(__file__).with_name("page.css").read_text()
    opening = (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{style}</style>\n<h1>{title}</h1>'
    )
    return opening + "\n".join(parts) + "</html>\n"


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "<tr>" + "".join(f"<th>{name}" for name in header) if header else ""
    body = "".join("<tr><td>" + "<td>".join(row) for row in rows)
    return f"<div class=wide><table>{head}{body}</table></div>"


def without_folders(text: str, most: int | None = None) -> str:
    """As HTML. People pass the page on, so it has only the name of a file."""
    return as_text(_FOLDERS.sub("", text), most)


def as_text(text: str, most: int | None = None) -> str:
    """As HTML that shows at most so many characters."""
    return escape(text[: most - 1] + "…" if most and len(text) > most else text)

"""Times as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

from earful.errors import UserError

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?\+?((?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)(?: ?s| ?secs?)?")
_COULD_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


class TimeParser:
    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` holds all the times of one file, which show what its commas mean."""
        self._has_decimal_commas = any(
            "," in text and not _COULD_BE_THOUSANDS.fullmatch(text) for text in texts
        )

    def __call__(self, text: str) -> float:
        if _COULD_BE_THOUSANDS.fullmatch(text) and not self._has_decimal_commas:
            raise UserError(
                f"{text} may be {text.replace(',', '.')} or {text.replace(',', '')}. Write one of those."
            )
        match = _TIME.fullmatch(unicodedata.normalize("NFKC", text))
        hours, minutes, seconds = match.groups("0") if match else ("0", "0", "nan")
        if not math.isfinite(
            time := 3600 * float(hours) + 60 * float(minutes) + float(seconds.replace(",", "."))
        ):
            raise UserError(f"{text[:40]!r} is not a time. Write seconds, as in 1.5, or 0:00:01.5.")
        return time

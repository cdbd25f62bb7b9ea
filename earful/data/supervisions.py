"""Which words belong to a lhotse cut. Its supervisions may reach past it, or lie on other channels."""

from typing import Any

Fields = dict[str, Any]
_SLACK = 0.05  # Seconds. Less holds no word, and may be rounding.


def channels_of(part: Fields, usual: list[int] | None = None) -> list[int]:
    channel = part["channel"] if usual is None else part.get("channel", usual)
    return channel if isinstance(channel, list) else [channel]


def supervisions_of(cut: Fields) -> list[Fields]:
    """The supervisions on the cut's channels, in order."""
    own = channels_of(cut)
    parts = (
        part for part in cut.get("supervisions") or [] if not set(own).isdisjoint(channels_of(part, own))
    )
    return sorted(parts, key=lambda part: part["start"])


def has_sides(cut: Fields) -> bool:
    """Whether its supervisions lie on different channels, like the two sides of a call."""
    own = channels_of(cut)
    return any(not set(own) <= set(channels_of(part, own)) for part in supervisions_of(cut))


def cuts_of_supervisions(cut: Fields) -> list[Fields]:
    """One cut for each supervision, of as much of it as lies within this cut."""
    cuts = []
    own = channels_of(cut)
    parts = supervisions_of(cut)
    if any(_is_inside(part, cut) and part["duration"] > cut["duration"] - _SLACK for part in parts):
        parts = [part for part in parts if _is_inside(part, cut)]  # It was trimmed to that one.
    for part in parts:
        start, end = max(0, part["start"]), min(cut["duration"], part["start"] + part["duration"])
        if end - start > _SLACK:
            place = {"start": cut["start"] + start, "duration": end - start}
            channels = [channel for channel in channels_of(part, own) if channel in own]
            id = part["id"] if _is_inside(part, cut) else f"{cut['id']}-{part['id']}"
            alone = [part | {"start": part["start"] - start}]
            cuts.append(cut | place | {"id": id, "channel": channels, "supervisions": alone})
    return cuts


def own_supervisions(cut: Fields) -> tuple[list[Fields], bool]:
    """The supervisions that belong to the cut, and whether it holds only a part of their words."""
    parts = [
        part
        for part in supervisions_of(cut)
        if _is_inside(part, cut) or _overlap(part, 0, cut["duration"]) > _SLACK
    ]
    inside = [part for part in parts if _is_inside(part, cut)]
    if named := [part for part in inside if part.get("id") == cut["id"] and len(inside) < len(parts)]:
        return named, False  # `trim_to_supervisions` made it for this one, perhaps with some context.
    if not inside:
        return parts, any(part.get("text") for part in parts)
    # A neighbour who only talks over the start or the end adds no words of the cut's own.
    first, last = inside[0]["start"], max(part["start"] + part["duration"] for part in inside)
    beyond = (
        _overlap(part, 0, cut["duration"]) - _overlap(part, first, last)
        for part in parts
        if part.get("text") and not _is_inside(part, cut)
    )
    return inside, any(seconds > _SLACK for seconds in beyond)


def _is_inside(part: Fields, cut: Fields) -> bool:
    return part["start"] >= -_SLACK and part["start"] + part["duration"] <= cut["duration"] + _SLACK


def _overlap(part: Fields, start: float, end: float) -> float:
    return max(0, min(end, part["start"] + part["duration"]) - max(start, part["start"]))

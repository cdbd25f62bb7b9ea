"""What a shard says about one of its clips, under the names that lists have."""

from collections.abc import Mapping
from typing import Any

from earful.prepare.columns import assign_roles
from earful.prepare.corpus import Utterance, tidy, transcript
from earful.prepare.split_names import split_named

_ROLES = ("id", "text", "speaker", "language", "split")


def roles_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An id that is a number may count rows or sentences, and is not taken."""
    plain = {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
    roles = assign_roles(tuple(name for name in plain if name != "words" or isinstance(plain[name], str)))
    found = {role: plain[roles[role]] for role in _ROLES if role in roles}
    if "subset" in roles and split_named(subset := str(plain[roles["subset"]]), expected=True):
        found.setdefault("split", subset)
    return {role: str(value) for role, value in found.items() if role != "id" or isinstance(value, str)}


def utterance_of(roles: Mapping[str, Any], usual_id: str, address: str, split: str) -> Utterance:
    """`split` is the shard's. `describe_members` weighs it against the clip's own."""
    return Utterance(
        tidy(roles.get("id")) or usual_id,
        address,
        split or "train",
        tidy(roles.get("speaker")),
        transcript(roles.get("text")),
        language=tidy(roles.get("language")),
        member=roles.get("member") or usual_id,
        stated_split=tidy(roles.get("split")) or "",
    )

"""What a shard says about one of its clips, under the names that lists have."""

from collections.abc import Mapping
from typing import Any

from earful.prepare.columns import assign_roles
from earful.prepare.corpus import Utterance, split_named, tidy, transcript

_ROLES = ("id", "text", "speaker", "language", "split")


def roles_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An id that is a number may count rows or sentences, and is not taken."""
    plain = {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
    roles = assign_roles(tuple(name for name in plain if name != "words" or isinstance(plain[name], str)))
    found = {role: plain[roles[role]] for role in _ROLES if role in roles}
    return {role: str(value) for role, value in found.items() if role != "id" or isinstance(value, str)}


def utterance_of(roles: Mapping[str, Any], usual_id: str, address: str, split: str) -> Utterance:
    return Utterance(
        tidy(roles.get("id")) or usual_id,
        address,
        split or split_named(roles.get("split", "")) or "train",
        tidy(roles.get("speaker")),
        transcript(roles.get("text")),
        language=tidy(roles.get("language")),
    )

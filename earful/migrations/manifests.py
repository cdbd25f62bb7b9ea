"""Manifests have no version. Those of commit e242c7c differ in the ids of some cuts."""


def had_absolute_path(old_id: str, new_id: str) -> bool:
    """Whether the old id is the new one with its file's whole path. It stays, as labels and runs use it."""
    return old_id.startswith("/") and old_id.endswith(f"/{new_id}")

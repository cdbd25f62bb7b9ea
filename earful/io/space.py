"""Finding out at the start that a job will not fit on its disk."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def shortage(needs: Iterable[tuple[Path, float]]) -> str | None:
    """Half a sentence, if a file system lacks the bytes that its folders need. Quotas do not show."""
    totals: dict[int, float] = defaultdict(float)
    folders: dict[int, tuple[Path, Path]] = {}
    for folder, size in needs:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        device = existing.stat().st_dev
        totals[device] += size
        folders.setdefault(device, (folder, existing))
    for device, (folder, existing) in folders.items():
        usage = shutil.disk_usage(existing)
        if usage.total and usage.free < totals[device]:  # Some network mounts state no size.
            needed, free = _describe(totals[device]), _describe(usage.free)
            return f"about {needed} on the disk of {folder}, which has {free} free"
    return None


def _describe(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"

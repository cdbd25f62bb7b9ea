"""CORPUS.prepared.json of earlier versions, brought up to the current one."""

from typing import Any

Stored = dict[str, Any]


def upgrade(ledger: Stored) -> Stored:
    if ledger["format_version"] == 1:
        ledger = _from_version_1(ledger)
    if ledger["format_version"] == 2:
        ledger = _from_version_2(ledger)
    return ledger


def _from_version_1(ledger: Stored) -> Stored:
    """It had one reason for each rejected path."""
    return ledger | {"format_version": 2, "rejected": list(ledger["rejected"].items())}


def _from_version_2(ledger: Stored) -> Stored:
    """It did not say which source each manifest came from, or whether the corpus was packed."""
    sources = (ledger["source"] or "").split(", ")
    ledger = {name: value for name, value in ledger.items() if name != "inputs"}  # Now in a journal.
    return ledger | {
        "format_version": 3,
        "origins": dict.fromkeys(ledger["manifests"], sources),
        "packing": any(copy.endswith(".tar") for copy in ledger.get("copies", [])),
    }

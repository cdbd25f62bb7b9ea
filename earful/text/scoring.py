"""Word and character errors."""

from collections.abc import Iterable, Sequence


def count_errors(pairs: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Totals over normalised (reference, hypothesis) pairs. Spaces count as characters."""
    import kaldialign  # Deferred: models must import on a machine that has only torch.

    names = {"errors": "total", "substitutions": "sub", "deletions": "del", "insertions": "ins"}
    totals = dict.fromkeys([*names, "words", "character_errors", "characters"], 0)
    for reference, hypothesis in pairs:
        totals["words"] += len(reference.split())
        totals["characters"] += len(reference)
        if reference != hypothesis:
            edits = kaldialign.edit_distance(reference.split(), hypothesis.split())
            for ours, theirs in names.items():
                totals[ours] += edits[theirs]
            totals["character_errors"] += kaldialign.edit_distance(list(reference), list(hypothesis))["total"]
    return totals


def aligned_errors(reference: str, hypothesis: str) -> str:
    """The words, with each error as (REFERENCE->HYPOTHESIS) and * for none."""
    import kaldialign

    pairs: Sequence[tuple[str, str]] = kaldialign.align(reference.split(), hypothesis.split(), "*")
    return " ".join(said if said == heard else f"({said}->{heard})" for said, heard in pairs)

"""--min-usable: a source of which too little is left, in entries or in hours, is refused."""

import math

from earful.data.cuts import describe_duration
from earful.errors import UserError
from earful.prepare.audit import AuditResult
from earful.prepare.corpus import NO_AUDIO
from earful.prepare.ledger import Ledger, in_brief
from earful.prepare.summary import counts_by_reason, rejections


def require_enough_usable(results: list[AuditResult], ledger: Ledger, origin: str, least: float) -> None:
    usable = [found for found in results if not found.verdict.rejection]
    entries = len(usable) + sum(not reason.startswith(NO_AUDIO) for _, reason in ledger.rejected)
    seconds = sum(map(_seconds, usable))
    all_seconds = sum(map(_seconds, results))
    if not usable:
        share = "None of the audio"
    elif len(usable) < least * entries:
        share = f"Only {len(usable):,} of the {entries:,} entries"
    elif seconds < least * all_seconds:
        share = f"Only {describe_duration(seconds)} of the {describe_duration(all_seconds)} of audio"
    else:
        return
    ledger.inputs = None
    ledger.save()
    remedy = "To go on with the rest, lower --min-usable." if usable else "Check the files, or --audio-root."
    first = next(iter(rejections(results) or ledger.rejected), None)
    details = f"The first is {first[0]}: {first[1]}. " if first else ""
    raise UserError(
        f"{share} in {in_brief(origin)} can be used:{counts_by_reason(ledger.rejected)}\n{details}"
        f"{ledger.path.with_name('rejected.tsv')} lists them all. {remedy}"
    )


def _seconds(found: AuditResult) -> float:
    """By the audio or, if that cannot be read, by the list. 0 where neither tells."""
    utterance, facts = found.utterance, found.facts
    whole = facts.frames / facts.rate if facts else utterance.stated_seconds
    start, end = utterance.span or (0.0, math.inf)
    if utterance.in_samples:
        start, end = (start / facts.rate, end / facts.rate) if facts else (0.0, 0.0)
    if end == math.inf:
        end = whole or 0.0
    return max(0.0, min(end - start, whole or math.inf))  # One mistyped time must not outweigh a corpus.

"""What a row of a list, a shard or a manifest says about its clip, and above all about its split."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from earful.data.split_rule import (
    AMBIGUOUS,
    SplitRule,
    are_abbreviated_splits,
    has_train_and_held_out,
    is_certain,
    is_held_out,
    is_split,
    split_named,
    strictest,
)
from earful.prepare.corpus import Utterance, clean_text, clean_transcript
from earful.prepare.readers.columns import assign_roles, is_missing, roles_among

_SHORT_NAME = re.compile(r"[^\W\d][\w -]{1,24}")
_FLAG_PREFIX = re.compile(r"^(is|in|for)[ _-]?", re.I)
_TRUE = ("1", "1.0", "true", "yes", "y", "x")
_FALSE = ("", "0", "0.0", "false", "no", "n")


def record_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A shard's row, by role. An id that is a number may count rows or sentences, and is not taken."""
    plain = {
        name: value
        for name, value in row.items()
        if isinstance(value, str | int | float) and not is_missing(value)
    }
    columns = assign_roles(tuple(name for name in plain if name != "words" or isinstance(plain[name], str)))
    record: dict[str, Any] = {"split_cells": split_cells(row)}
    for role in ("id", "text", "speaker", "language"):
        if role in columns and (role != "id" or isinstance(plain[columns[role]], str)):
            record[role] = str(plain[columns[role]])
    return record


def utterance_of_record(record: Mapping[str, Any], usual_id: str, address: str, split: str) -> Utterance:
    """`split` is the shard's. It is later weighed against the clip's own."""
    return Utterance(
        clean_text(record.get("id")) or usual_id,
        address,
        split or "train",
        clean_text(record.get("speaker")),
        clean_transcript(record.get("text")),
        language=clean_text(record.get("language")),
        member=record.get("member") or usual_id,
        split_cells=record.get("split_cells") or None,
    )


def split_cells(row: Mapping[str, Any]) -> dict[str, str]:
    """By column, the cells of a row that may tell its split. An object, such as `custom`, is searched too."""
    cells: dict[str, str] = {}
    for column, value in row.items():
        role = _role(column)
        if isinstance(value, dict):
            cells |= split_cells(value)
        elif (
            role in ("", "split", "subset") and isinstance(value, str | int | float) and not is_missing(value)
        ):
            text = str(value).strip()
            may_be_name = _SHORT_NAME.fullmatch(text) and (role or split_named(text, expected=True))
            if role == "split" or may_be_name or flagged_split(column):
                cells[column] = text
    return cells


@cache
def _role(column: str) -> str:
    return min(roles_among([column]), default="")


@cache
def flagged_split(column: str) -> str:
    """The split that a column of true and false would mark, as is_test or holdout."""
    name = _FLAG_PREFIX.sub("", column)
    split = split_named(name)
    return split if is_certain(name) and is_split(split) else ""


def splits_of_rows(
    rows: Sequence[Mapping[str, str]], rule: SplitRule, only_splits: Collection[str] = ()
) -> tuple[list[str], set[str]]:
    """Each row's split, from its `split_cells`, and the columns that were used.

    The columns in `only_splits` are known to have no other values than these cells.
    """
    values = defaultdict(set)
    for cells in rows:
        for column, value in cells.items():
            values[column].add(value)
    has_split_column = any(_role(column) == "split" for column in values)
    splits: dict[tuple[str, str], str] = {}  # By column and value.
    for column, own in values.items():
        certain = [split_named(value) for value in own if is_certain(value)]
        is_subset = _role(column) == "subset"
        if _role(column) == "split" or (is_subset and are_abbreviated_splits(own)):
            splits |= {(column, value): rule.of_cell(value) for value in own if value}
        elif (
            is_subset
            or has_train_and_held_out(certain)
            or (column in only_splits and len(certain) == len(own))
        ):
            splits |= {
                (column, value): rule.of_cell(value) for value in own if split_named(value, expected=True)
            }
        elif flagged_split(column) and not has_split_column:
            # A column such as `valid` may mean something else, so the user is asked.
            name, marks = (column, _TRUE) if is_held_out(flagged_split(column)) else (f"not_{column}", _FALSE)
            for value in own:
                if value.lower() in marks:
                    splits[column, value] = rule.answered(AMBIGUOUS + name, name)
    by_row = [strictest("", *(splits.get(cell, "") for cell in cells.items())) for cells in rows]
    return by_row, {column for column, _ in splits}

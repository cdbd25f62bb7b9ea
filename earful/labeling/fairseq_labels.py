"""fairseq's labels: a .tsv (a root, then an audio path per line) and a .km (a line of labels per path)."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path, PurePosixPath

import numpy as np

from earful.data.cuts import CutTable
from earful.data.labels import LabelStore, labels_in_memory, parse_labels
from earful.errors import UserError
from earful.text.files import TextReader
from earful.text.tsv import read_tsv

_USUAL_RATES = (50, 100)
_LONGEST_LINE = 10**8  # Characters: days of labels.


def read_fairseq_labels(
    tsv_files: Sequence[Path], cuts: CutTable, rate: float | None, clusters: int | None
) -> LabelStore:
    """A line belongs to the cut whose id is its relative path, or else its file's stem."""
    samples = dict(zip(cuts.ids, cuts.samples.tolist(), strict=True))
    by_id: dict[str, np.ndarray] = {}
    for tsv in tsv_files:
        for number, audio, labels in _read_pair(tsv):
            cut_id = next((name for name in (audio, PurePosixPath(audio).stem) if name in samples), None)
            if cut_id and not np.array_equal(by_id.setdefault(cut_id, labels), labels):
                raise UserError(f"{tsv}, line {number} gives cut {cut_id} a second set of labels. Keep one.")
    if not any(map(len, by_id.values())):
        raise UserError(
            f"No file in {tsv_files[0]} has the id of a cut, such as {cuts.ids[0]}. Check --manifest-dir."
        )
    implied = 16_000 * sum(map(len, by_id.values())) / sum(samples[cut_id] for cut_id in by_id)
    info = {
        "num_clusters": clusters or 1 + max(int(labels.max(initial=0)) for labels in by_id.values()),
        "label_rate": rate or min(_USUAL_RATES, key=lambda usual: abs(usual - implied)),
        "source": {"features": "fairseq"},
    }
    origin = ", ".join(str(tsv.with_suffix(".km")) for tsv in tsv_files)
    return labels_in_memory(by_id, info, origin, "Check the pairs, --label-rate and --num-clusters.")


def _read_pair(tsv: Path) -> Iterator[tuple[int, str, np.ndarray]]:
    km = tsv.with_suffix(".km")
    for path in (tsv, km):
        if not path.is_file():
            raise UserError(f"{path} does not exist. --from-fairseq takes NAME.tsv, with NAME.km beside it.")
    reader = TextReader(longest_line=_LONGEST_LINE)
    root, entries = read_tsv(tsv, reader)
    if root.number > 1 and (root.others or PurePosixPath(root.path).suffix):  # The root's line is empty.
        entries = chain([root], entries)
    lines = (line for line in reader.lines(km) if line[1].strip())
    for count, (entry, line) in enumerate(zip_longest(entries, lines), 1):
        if entry is None or line is None:
            raise UserError(
                f"{km} and {tsv} differ in length, from line {count} of the labels. Each path needs one line."
            )
        labels = parse_labels(line[1])
        if labels is None:
            raise UserError(f"{km}, line {line[0]} is not whole numbers from 0 to 65,535. Check the file.")
        yield entry.number, entry.path, labels

"""Wrong labels would train silently for weeks, so each kind is refused before the first update."""

import numpy as np
import pytest

from earful.data.label_folder import read_labels, write_labels

CASES = {
    "missing": (lambda id, labels: None if id == "clip04" else labels, "no labels for the cuts clip04"),
    "out of range": (
        lambda id, labels: labels + 20 * (id == "clip07"),
        "Cut clip07 has the label 31, which is out of range",
    ),
    "nearly constant": (
        lambda id, labels: np.where(np.arange(len(labels)) % 20, 3, labels),
        "are the same: 95",
    ),
    "another rate": (
        lambda id, labels: labels[::2],
        "at 100 Hz. Cut clip09 has 999 for 20.00 s, which implies 50 Hz",
    ),
    "other audio": (lambda id, labels: labels[:-30] if id == "clip00" else labels, "The labels of 1 of"),
}


@pytest.fixture
def changed(corpus):
    real = read_labels(corpus / "labels")
    ids = [f"clip{number:02}" for number in range(24)]
    return lambda change: [(id, new) for id in ids if (new := change(id, real[id])) is not None]


def write_pair(tsv, labelled):
    tsv.write_text("/somewhere/else\n" + "".join(f"speaker/{id}.flac\t123\n" for id, _ in labelled))
    tsv.with_suffix(".km").write_text("".join(" ".join(map(str, labels)) + "\n" for _, labels in labelled))


@pytest.fixture
def import_pair(cli, corpus, tmp_path):
    folders = ("--manifest-dir", corpus / "manifests", "--label-dir", tmp_path / "labels")
    return lambda *flags, **options: cli(
        "label", *folders, "--from-fairseq", tmp_path / "a.tsv", *flags, **options
    )


@pytest.mark.parametrize(("change", "message"), CASES.values(), ids=CASES)
def test_training_refuses(train, changed, tmp_path, change, message):
    write_labels(tmp_path, changed(change), {"num_clusters": 12, "label_rate": 100})
    assert message in train(label_dir=tmp_path, dry_run=True, fails=True).err


@pytest.mark.parametrize(("change", "message"), CASES.values(), ids=CASES)
def test_the_fairseq_import_refuses(import_pair, changed, tmp_path, change, message):
    write_pair(tmp_path / "a.tsv", changed(change))
    assert message in import_pair("--num-clusters", 12, "--label-rate", 100, fails=True).err
    assert not (tmp_path / "labels").exists()


def test_fairseq_labels_are_matched_by_id_and_their_rate_is_found(import_pair, changed, tmp_path):
    labelled = changed(lambda id, labels: labels[::2])
    write_pair(tmp_path / "a.tsv", [*reversed(labelled), ("stranger", [1, 2])])
    import_pair()
    store = read_labels(tmp_path / "labels")
    assert (store.rate, store.num_clusters) == (50, 1 + max(labels.max() for _, labels in labelled))
    assert all(np.array_equal(store[id], labels) for id, labels in labelled)


@pytest.mark.parametrize(("encoding", "end"), [("utf-16", "\r\n"), ("utf-8-sig", "\n\n")])
def test_fairseq_labels_and_alignments_are_read_however_they_were_saved(
    import_pair, changed, tmp_path, encoding, end
):
    write_pair(tmp_path / "a.tsv", changed(lambda id, labels: labels))
    (tmp_path / "a.ctm").write_text("clip00 1 0 1 AA\nclip00 1 1 1 \u014b\n", "utf-8")
    import_pair("--phones", tmp_path / "a.ctm")
    clean = read_labels(tmp_path / "labels").info
    for path in tmp_path.glob("a.*"):
        path.write_bytes(path.read_text("utf-8").replace("\n", end).encode(encoding))
    import_pair("--phones", tmp_path / "a.ctm")
    assert read_labels(tmp_path / "labels").info == clean and clean["pnmi"] > 0


def test_a_tsv_of_absolute_paths_may_have_an_empty_root(import_pair, changed, corpus, tmp_path):
    write_pair(tsv := tmp_path / "a.tsv", changed(lambda id, labels: labels))
    tsv.write_text(tsv.read_text().removeprefix("/somewhere/else").replace("speaker/", "/speaker/"))
    import_pair()
    assert np.array_equal(*(read_labels(folder / "labels")["clip00"] for folder in (tmp_path, corpus)))


@pytest.mark.parametrize(("km", "message"), [("1 2\n", "line 2"), ("1 2\n1 x\n", "a.km, line 2")])
def test_a_broken_km_file_is_named(import_pair, tmp_path, km, message):
    write_pair(tmp_path / "a.tsv", [("clip00", [1]), ("clip01", [1])])
    (tmp_path / "a.km").write_text(km)
    assert message in import_pair(fails=True).err


def test_a_truncated_label_file_is_refused(train, changed, tmp_path):
    write_labels(tmp_path, changed(lambda id, labels: labels), {"num_clusters": 12, "label_rate": 100})
    (tmp_path / "labels.bin").write_bytes(b"\0\0")
    assert "are damaged" in train(label_dir=tmp_path, fails=True).err

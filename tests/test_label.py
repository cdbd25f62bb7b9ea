import json

import numpy as np
import pytest
from kit import CLUSTERS

from earful.data.labels import read_labels, write_labels
from earful.labeling.phones import phone_scores


def test_labels_are_repeatable_and_skipped_until_an_input_changes(cli, corpus, tmp_path):
    command = ("label", "--manifest-dir", corpus / "manifests", "--label-dir", tmp_path, "--num-clusters")
    cli(*command, CLUSTERS, "--num-workers", 0)
    store = read_labels(tmp_path)
    assert (store.num_clusters, store.rate, len(store["clip00"])) == (CLUSTERS, 100, 198)
    assert store.identity == read_labels(corpus / "labels").identity
    assert "up to date" in cli(*command, CLUSTERS).out
    assert "up to date" in cli(*command[:-1]).out
    assert "Fitting k-means on 1 cuts" in cli(*command, 5, "--fit-duration", 1).out
    assert read_labels(tmp_path)["clip09"].max() == 4


@pytest.mark.parametrize(("labels", "pnmi", "purity"), [([0, 1, 2, 2], 1, 1), ([0, 1, 0, 1], 0, 0.5)])
def test_phone_scores(tmp_path, labels, pnmi, purity):
    write_labels(tmp_path, [("a", np.repeat(labels, 10))], {"num_clusters": 3, "label_rate": 100})
    scores = phone_scores(read_labels(tmp_path), {"a": [(0.01, 0.21, "AA"), (0.21, 0.41, "B")]})
    assert (scores["pnmi"], scores["phone_purity"]) == pytest.approx((pnmi, purity))


@pytest.mark.parametrize(("text", "message"), [("clip00 1 0.0 AA", "line 1"), ("other 1 0 1 AA", "No id in")])
def test_bad_alignments_are_refused_before_any_work(cli, corpus, tmp_path, text, message):
    (tmp_path / "phones.ctm").write_text(text)
    folders = ("--manifest-dir", corpus / "manifests", "--label-dir", tmp_path / "labels")
    assert message in cli("label", *folders, "--phones", tmp_path / "phones.ctm", fails=True).err
    assert not (tmp_path / "labels").exists()


@pytest.mark.slow
def test_pnmi_on_real_speech(cli, shared, tmp_path):
    cli("prepare", shared / "speech/unlabelled", "--manifest-dir", tmp_path)
    cli(
        "label", "--manifest-dir", tmp_path, "--label-dir", tmp_path, "--phones", shared / "speech/phones.ctm"
    )
    assert json.loads((tmp_path / "info.json").read_text())["pnmi"] == pytest.approx(0.33, abs=0.03)

import json
import re

import lhotse
import numpy as np
import pytest
from kit import assert_same_weights, finetune_flags, melody, metrics, pretrain_flags, write_audio
from processes import finish, start

from earful.cli.main import main
from earful.data import index
from earful.data.balance import BalanceConfig, Groups
from earful.data.plan import Balance, CropConfig, plan_epoch
from earful.text.rule import TextRule

WEIGHTS = ("cy=3", "EN=1")


@pytest.fixture(scope="module")
def bilingual(tmp_path_factory):
    """24 English clips and 4 Welsh ones, packed into shards and labelled, with noises and rooms."""
    root, rng, rows = tmp_path_factory.mktemp("bilingual"), np.random.default_rng(0), ["path,text,lang,split"]
    for n in range(34):
        write_audio(root / f"{n}.flac", melody(2 + n % 2, n))
        rows.append(
            f"{n}.flac,DO RE {'MI' * (n % 3)},{'cy' if 23 < n < 30 else 'en'},{'dev' if n > 27 else 'train'}"
        )
    (root / "talks.csv").write_text("\n".join(rows))
    main(["prepare", str(root / "talks.csv"), "--manifest-dir", str(root / "manifests"), "--pack"])
    main(["label", f"--manifest-dir={root}/manifests", f"--label-dir={root}/labels", "--num-clusters=5"])
    for name, envelope in (("noises", 1), ("rooms", np.exp(-np.arange(8000) / 1000))):
        write_audio(root / f"{name}/a.wav", 0.1 * envelope * rng.standard_normal(8000))
        main(["prepare", str(root / name), "--manifest-dir", str(root / "extras")])
    return root


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ({"corpus_weight": ("a=1", "b=2", "c=5")}, lambda hours: [1, 2, 5]),
        ({"corpus_temperature": 0.5}, np.sqrt),
        ({"corpus_temperature": 1.0, "corpus_weight": ("c=4",)}, lambda hours: hours * [1, 1, 4]),
    ],
)
def test_the_drawn_shares_match_the_weights_and_no_cut_is_favoured(flags, shares):
    rng = np.random.default_rng(0)
    of_cut = rng.choice(3, 20_000, p=[0.9, 0.09, 0.01])
    lengths = rng.integers(32_000, np.array([400_000, 200_000, 60_000])[of_cut])
    groups = Groups("corpus", list("abc"), of_cut, np.bincount(of_cut, lengths) / 16_000 / 3600)
    balance, wanted = Balance(groups, groups.shares(BalanceConfig(**flags))), np.array(shares(groups.hours))
    plans = [plan_epoch(lengths, CropConfig(), 7, epoch, balance) for epoch in range(1, 11)]
    audio = sum(np.bincount(of_cut[each.rows], minlength=3) * each.samples for each in plans[0])
    np.testing.assert_allclose(audio / audio.sum(), wanted / wanted.sum(), rtol=0.01)
    assert audio.sum() == pytest.approx(CropConfig().batch_lengths(lengths).sum(), rel=0.01)
    assert len(set(map(len, plans))) == 1
    taken = np.bincount(np.concatenate([plan.rows for plan in plans]))
    assert taken.min() > 0 and np.ptp(taken[of_cut == 0]) <= 2


def test_a_dry_run_prints_hours_and_repeats(train, bilingual):
    out = train(data=bilingual, corpus_weight=WEIGHTS, dry_run=1).out
    rows = {
        name: re.search(rf"{name} +[\d.]+ +[\d.]+ +([\d.]+)% +([\d.]+)", out).groups()
        for name in ("cy", "en")
    }
    np.testing.assert_allclose(np.array(list(rows.values()), float), [[75, 5.25], [25, 0.29]], rtol=0.07)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"corpus_weight": "cy=1"}, "leaves out en"),
        ({"corpus_weight": "cy=1,en=1,eng=1"}, "Did you mean en?"),
        ({"corpus_weight": "cy=0"}, "W above 0"),
        ({"corpus_temperature": 0.5, "group_by": "corpus"}, "only talks"),
        ({"noise_snr": 5}, "no effect"),
        ({"speed_factors": 0.9}, "earful finetune"),
        ({"enable_musan": 1}, "musan_cuts.jsonl.gz"),
    ],
)
def test_mistakes_are_named(train, bilingual, flags, message):
    assert message in train(data=bilingual, fails=True, **flags).err


def test_corpora_are_groups_too_and_each_is_held_out(train, corpus, exp, tmp_path):
    cuts = list(lhotse.load_manifest(corpus / "manifests/audio_cuts_train.jsonl.gz"))
    lhotse.CutSet(cuts[:20]).to_file(tmp_path / "big_cuts_train.jsonl.gz")
    lhotse.CutSet(cuts[20:]).to_file(tmp_path / "small_cuts_train.jsonl.gz")
    train(manifest_dir=tmp_path, corpus_temperature=0, max_updates=1)
    assert metrics(exp, "valid")[0].keys() >= {"group/big/loss", "group/small/accuracy"}


def test_validation_reports_each_language_and_weighs_it_as_training_does(cli, finetune, bilingual, tmp_path):
    flags = {"manifest_dir": bilingual / "manifests", "max_updates": 1}
    out = finetune(tmp_path / "balanced", corpus_weight=WEIGHTS, **flags).out
    (line,) = metrics(tmp_path / "balanced", "valid")
    for name in ("loss", "cer"):
        assert line[name] == pytest.approx(0.75 * line[f"group/cy/{name}"] + 0.25 * line[f"group/en/{name}"])
    assert line["group/cy/loss"] != line["group/en/loss"] and "  cy: loss" in out
    cli("report", tmp_path)
    assert f"<td>cy<td>{line['group/cy/loss']:.3f}" in (tmp_path / "report.html").read_text()


def test_k_means_samples_by_the_shares(cli, bilingual, tmp_path):
    label = ["label", "--manifest-dir", bilingual / "manifests", "--label-dir", tmp_path, "--num-clusters", 5]
    counts = dict(re.findall(r"  (\w\w): (\d+) cuts", cli(*label, "--corpus-weight", ",".join(WEIGHTS)).out))
    assert int(counts["cy"]) == pytest.approx(21, abs=1) and int(counts["en"]) == pytest.approx(7, abs=2)
    assert json.loads((tmp_path / "info.json").read_text())["source"]["corpus_weight"] == list(WEIGHTS)
    assert "up to date" in cli(*label).out


def test_a_resumed_run_reads_neither_transcripts_nor_labels_again(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_KEEPING", 0)
    cuts = list(lhotse.load_manifest(corpus / "transcribed/audio_cuts_train.jsonl.gz"))
    for cut in cuts:
        cut.custom["kmeans"] = " ".join(map(str, np.arange(int(cut.duration * 50)) % 7))
    lhotse.CutSet(cuts).to_file(tmp_path / "a_cuts_train.jsonl.gz")
    rule, ruled = TextRule.__call__, []
    monkeypatch.setattr(TextRule, "__call__", lambda self, text: ruled.append(text) or rule(self, text))
    for _ in range(2):
        ruled.clear()
        own = {"manifest_dir": tmp_path, "max_updates": 1}
        out = cli(*finetune_flags(corpus, tmp_path / "ctc", **own)).out
        out += cli(*pretrain_flags(corpus, tmp_path / "hubert", label_dir=None, **own)).out
        first = "Resuming" not in out
        assert ("Indexing custom.kmeans" in out) == ("Indexing the training texts" in out) == first
    assert not first and len(ruled) < len(cuts)


@pytest.mark.slow
@pytest.mark.parametrize("flags_of", [pretrain_flags, finetune_flags])
def test_a_killed_run_with_everything_on_resumes_bit_for_bit(flags_of, bilingual, tmp_path):
    def flags(name, **changes):
        extras = {kind: bilingual / f"extras/{kind}_cuts_train.jsonl.gz" for kind in ("noises", "rooms")}
        own = {"manifest_dir": bilingual / "manifests", "corpus_weight": WEIGHTS, "max_duration": 10}
        own |= {"noise_cuts": extras["noises"], "rir_cuts": extras["rooms"], "mix_prob": 0.3}
        own |= {"speed_factors": (0.9, 1, 1.1), "enable_spec_aug": 1} if flags_of is finetune_flags else {}
        return flags_of(bilingual, tmp_path / name, max_updates=12, save_every_n=2, **own | changes)

    finish(start(flags("whole", accum_grad=2)))
    finish(start(flags("killed", accum_grad=2), PLANT="killed_while_saving 3 writing"), -9)
    assert "Resuming" in finish(start(flags("killed", accum_grad=2, num_workers=0)))
    assert_same_weights(tmp_path / "whole/last.pt", tmp_path / "killed/last.pt")
    finish(start(flags("ranks", world_size=2)))
    one, two = ([line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("whole", "ranks"))
    assert two == pytest.approx(one, rel=1e-4)

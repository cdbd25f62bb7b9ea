"""run.sh --init-from: its plan, and its stages."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kit import ROOT, melody, write_audio, write_cuts
from test_recipe import place, run  # noqa: F401

from benchmarks.broadcast import at_level, music
from earful import UserError
from earful.audio.reading import read_audio
from earful.data.cuts import read_cuts
from earful.experiment.checkpoint import write_checkpoint
from earful.tasks.resolution import resolve
from earful.text.vocabulary import Vocabulary
from local.adaptation import plan
from local.adaptation.__main__ import named_settings
from local.adaptation.choose import choose
from local.adaptation.cost import Cost
from local.adaptation.splits import Splits, find_splits

W2V_BERT = Cost([2.4e9 * layer for layer in (5, 14, 24)], 580_000_000)  # Its cost, in a model of 3 layers.
BROADCASTS = {
    "awb": ("train", 15, True),
    "slt": ("train", 110, False),
    "rms": ("test", 12, True),
}


@pytest.fixture
def planner(save, tmp_path, monkeypatch):
    def make(hours=1, untranscribed=0, gigabytes=None, vocabulary=None, **model):
        folder = tmp_path / f"{hours}-{untranscribed}"
        if not folder.exists():
            folder.mkdir()
            write_cuts(folder, "talks/train", int(240 * hours), seconds=15, speakers=9)
            write_cuts(folder, "talks/dev", 20, seconds=15, speakers=2)
        memory = SimpleNamespace(total_memory=(gigabytes or 0) * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: memory)
        monkeypatch.setattr("earful.tasks.resolution.uses_gpu", lambda device: device == "cuda")
        monkeypatch.setattr(Cost, "of", lambda settings: W2V_BERT)
        made = plan.Planner(
            source=save(vocabulary, encoder_layers=3, **model),
            folders={name: tmp_path / name for name in ("source", "continued", "finetune")},
            splits=Splits([folder / "talks_cuts_train.jsonl"], folder / "talks_cuts_dev.jsonl", []),
            data_dir=folder,
            device=torch.device("cuda" if gigabytes else "cpu"),
            world_size=1,
            objective=None,
            users_settings=(),
        )
        made.audio += 3600 * untranscribed
        return made

    return make


def frozen_part(stage):
    names = ("keep_layers", "freeze_layers", "lora_rank", "adapters_only", "checkpoint_activations")
    return {name: stage.values[name] for name in names if name in stage.values}


@pytest.mark.parametrize(
    ("gigabytes", "expected"),
    [
        (None, {"keep_layers": 2, "freeze_layers": 2}),
        (12, {"lora_rank": 16, "checkpoint_activations": True}),
        (24, {"checkpoint_activations": True}),
        (80, {}),
    ],
)
def test_the_device_decides_what_is_trained(planner, gigabytes, expected):
    planned = planner(untranscribed=20, gigabytes=gigabytes)
    assert frozen_part(planned.finetune) == expected
    assert isinstance(planned.continued, plan.Stage) == bool(gigabytes)


def test_pretraining_goes_on_only_with_much_more_audio_and_without_labels(planner):
    assert "less than 5 times" in planner(untranscribed=2, gigabytes=24).continued
    assert planner(untranscribed=20, gigabytes=24).continued.values["objective"] == "bestrq"
    assert (
        planner(untranscribed=20, gigabytes=24, objective="wav2vec2").continued.values["objective"]
        == "wav2vec2"
    )


def test_a_recogniser_keeps_its_layers_and_trains_its_adapters(planner):
    mms = {"vocabulary": Vocabulary.of_characters(["DO RE"]), "objective": "recognition", "adapter_dim": 4}
    assert frozen_part(planner(**mms).finetune) == {"freeze_layers": 1, "adapters_only": True}
    planned = planner(untranscribed=20, gigabytes=24, **mms)
    assert (
        frozen_part(planned.finetune) == {"adapters_only": True, "checkpoint_activations": True}
        and "its head" in planned.continued
    )


def test_a_cpu_takes_only_the_hours_that_it_can_finish(planner):
    stage = planner(hours=8).finetune
    assert 4.5 < read_cuts(stage.values["train_cuts"]).seconds / 3600 < 5 and stage.operations < 900e12


def test_a_run_that_has_begun_keeps_its_plan_on_another_device(planner, tmp_path):
    on_cpu = planner(untranscribed=20)
    run = {"objective": "recognition", "pretrained_dir": on_cpu.source, "exp_dir": tmp_path / "finetune"}
    job = resolve(on_cpu.finetune.values | run)
    (tmp_path / "finetune").mkdir()
    write_checkpoint(tmp_path / "finetune/last.pt", {"model": {}, "optimizer": {}, **job.to_checkpoint()})
    on_gpu = planner(untranscribed=20, gigabytes=80)
    assert resolve(on_gpu.finetune.values | run).run == job.run and "has begun" in on_gpu.continued


def test_dev_cuts_leave_the_training_data_and_a_corpus_needs_transcripts(corpus, tmp_path):
    splits = find_splits(shutil.copytree(corpus / "transcribed", tmp_path / "manifests"), tmp_path)
    train, dev = (set(read_cuts(manifests).ids) for manifests in (splits.train, [splits.dev]))
    assert dev and not train & dev and len(train | dev) == 24
    with pytest.raises(UserError, match="needs transcripts"):
        find_splits(corpus / "manifests", tmp_path)


def test_a_dev_split_of_long_recordings_is_scored_but_does_not_validate(tree):
    write_audio(tree / "talks/dev/long.wav", melody(45, 30))
    (tree / "talks/dev/long.txt").write_text("DO RE MI")
    (tree / "talks/train").mkdir()
    for path in tree.root.glob("talks/talk*"):
        path.rename(tree / "talks/train" / path.name)
    tree("prepare")
    splits = find_splits(tree / "manifests", tree / "derived")
    assert read_cuts([splits.dev]).seconds == 2.5 and read_cuts(splits.scored).seconds == 45


def test_the_model_with_the_fewest_errors_is_kept_unless_dev_was_trained_on(tmp_path):
    def chosen(*errors, trained_on=0):
        for number, count in enumerate(errors):
            scores = {
                "format_version": 2,
                "wer": 0,
                "cer": 0,
                "errors": 0,
                "words": 1,
                "character_errors": count,
            }
            (tmp_path / str(number)).mkdir(exist_ok=True)
            (tmp_path / str(number) / "scores.json").write_text(
                json.dumps(scores | {"cuts_trained_on": trained_on})
            )
        return choose({str(number): tmp_path / str(number) for number in range(len(errors))})

    assert (chosen(9, 5), chosen(5, 9), chosen(5, 5), chosen(5, 9, trained_on=1)) == ("1", "0", "0", "1")


def test_the_users_flags_and_config_files_replace_the_plans(tmp_path):
    (tmp_path / "mine.toml").write_text("lr = 1e-3\n[recognition]\nmask-prob = 0.1\n")
    named = named_settings(["--train-cuts=a", "--config", str(tmp_path / "mine.toml")])
    assert named == {"train_cuts", "config", "lr", "mask_prob"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--init-from a/b --preset base", "comes from the model"),
        ("--init-from a/b --stage 4 --stop-stage 4", "no stages 3 to 5"),
        ("--lm-text nowhere", "is not a file"),
    ],
)
def test_mistakes_are_explained(tmp_path, arguments, message):
    assert message in run(ROOT / "run.sh", *arguments.split(), cwd=tmp_path, status=1)


def write_broadcast(path, seconds, has_subtitles):
    """Music, and then so much of the bundled sample's voice of that name."""
    folder, opening = ROOT / "earful/prepare/sample_data", 5
    rows = [line.split("\t") for line in (folder / "utterances.tsv").read_text().splitlines()]
    cues = [row[2:] for row in rows if row[0].startswith(path.stem) and int(row[3]) <= seconds * 16_000]
    speech = read_audio(str(folder / f"{path.stem}.opus"), 0, int(cues[-1][1]))
    write_audio(
        path, np.concatenate([at_level(music(np.random.default_rng(0), opening * 16_000), 0), speech])
    )
    if has_subtitles:
        times = [" --> ".join(f"00:{opening + int(time) / 16_000:06.3f}" for time in cue[:2]) for cue in cues]
        blocks = [f"{span}\n- {text.capitalize()}.\n" for span, (*_, text) in zip(times, cues, strict=True)]
        path.with_suffix(".en.vtt").write_text("\n".join(["WEBVTT\n", *blocks]))


@pytest.mark.slow
def test_both_models_are_fine_tuned_and_only_the_better_one_sees_the_test_split(place, save, tmp_path):  # noqa: F811
    for voice, (split, seconds, has_subtitles) in BROADCASTS.items():
        write_broadcast(tmp_path / "corpus" / split / f"{voice}.flac", seconds, has_subtitles)
    (tmp_path / "text.txt").write_text("BLACK BLACK BOOKS\nFOUR FOUR NOW\n")
    shutil.move(save(preset="tiny", objective="data2vec2"), tmp_path / "public.pt")
    options = [
        "--corpus=corpus",
        "--init-from=public.pt",
        "--lm-text=text.txt",
        "--data-dir=data",
        "--exp-dir=exp",
    ]
    # Three updates of pretraining are unusable, so the run's record is cleared when it ends.
    shim = tmp_path / "bin/python"
    continued = tmp_path / "exp/public-continued"
    clear = (
        f'[[ "$3" != pretrain ]] || {{ : >{continued}/metrics.jsonl; echo finished >{continued}/status; }}'
    )
    shim.write_text(shim.read_text().replace("exec ", "").rstrip() + f" || exit\n{clear}\n")
    output = run(ROOT / "run.sh", *options, **place)
    assert re.findall(r"== run.sh, stage (\d)", output) == ["0", "2", "6", "7"]
    train = read_cuts([tmp_path / "data/manifests/corpus_cuts_train.jsonl.gz"])
    assert (
        10 < train.take(~train.texts.empty).seconds < 16 and 100 < train.take(train.texts.empty).seconds < 112
    )
    assert (tmp_path / "data/manifests/report.html").exists()
    assert "2. Continue pretraining with data2vec2" in output and "Expected time" in output
    errors = {name: int(count) for count, name in re.findall(r"(\d+) for \S+/(public\S*finetune)", output)}
    assert len(errors) == 2
    decoded = sorted(tmp_path.glob("exp/*/decode/*test*"))
    assert [folder.name for folder in decoded] == ["corpus-test-lm-tuned"]
    best = tmp_path / "exp" / min(errors, key=errors.get)
    assert {folder.parents[1] for folder in decoded} == {best} and "black black books" in (
        best / "lm.arpa"
    ).read_text()
    assert all(name in (tmp_path / "exp/report.html").read_text() for name in errors)

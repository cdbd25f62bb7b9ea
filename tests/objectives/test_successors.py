"""data2vec 2.0, DinoSR, BEST-RQ and WavLM, against their references and against plain formulas."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import (
    FIRST_PASS,
    START,
    SUCCESSORS,
    assert_near,
    gradients,
    make_batch,
    make_objective,
    make_stepper,
    masked_batch,
    metrics,
    stored,
)
from safetensors.torch import load_file

import earful
from earful.config.layers import Defaults
from earful.config.model import ModelSettings
from earful.experiment import health
from earful.interop import fairseq, fairseq_data2vec
from earful.interop.foreign import to_our_names
from earful.interop.pickles import plain, read_pickle
from earful.interop.sources import open_model
from earful.models.transformer.position import Alibi
from earful.objectives.masking import positions
from earful.progress import Progress
from earful.report.run import find_runs

UPDATE = Progress(15_000)


def part(case, prefix):
    return {name.removeprefix(prefix): t.float() for name, t in case.items() if name.startswith(prefix)}


def assert_all_near(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_near(ours[name], theirs[name], name)


def assert_teacher_moves(objective, sums, expected):
    """It moves by a thousandth, so the step itself is compared."""
    before = {name: w.clone() for name, w in objective.teacher.encoder.state_dict().items()}
    with torch.no_grad():
        objective.after_update(UPDATE, sums)
    assert {f"backbone.encoder.{name}" for name in before} == expected.keys()
    for name, weight in objective.teacher.encoder.state_dict().items():
        step = expected[f"backbone.encoder.{name}"] - before[name]
        assert_near(weight - before[name], step, name, relative=3e-3, absolute=1e-7)


def test_fairseq_data2vec2(shared):
    path = shared / "reference/fairseq-data2vec2.pt"
    checkpoint, case = open_model(path), load_file(path.with_suffix(".safetensors"))
    published = {"teacher_decay": (0.999, 0.99999), "teacher_decay_updates": 75_000}
    exact = {"conv_grad_scale": 1, "feature_grad_mult": 1, "encoder_layerdrop": 0, "decoder_dropout": 0}
    objective = ModelSettings.from_values(checkpoint["settings"] | published | exact).build()
    objective.load_state_dict(checkpoint["model"])

    def ours(prefix):
        return to_our_names(fairseq_data2vec.renumbered(part(case, prefix), 0), fairseq_data2vec.NAMES)[0]

    assert_near(earful.load(path)(case["waveform"])[0], case["hidden"])
    mask = case["mask"].flatten(0, 1)
    objective.gaps = lambda *_: case["decoder_noise"].flatten(0, 1)
    batch = masked_batch(case["waveform"], mask, kept=positions(~mask.numpy()))
    loss = objective(batch, FIRST_PASS)
    assert batch.targets.count == case["count"]
    assert_near(loss.total, case["loss"])
    loss.total.backward()
    assert_all_near(gradients(objective), ours("grad."))
    assert_teacher_moves(objective, loss.sums, ours("teacher_after."))


def test_data2vec2_large_keeps_layers_apart_and_may_lack_its_teacher(shared, tmp_path):
    path = shared / "reference/fairseq-data2vec2.pt"
    saved = read_pickle(path)
    config = plain(saved["cfg"])
    config["model"]["depth"], config["model"]["modalities"]["audio"]["prenet_depth"] = 2, 1
    places = {
        "blocks.0": "modality_encoders.AUDIO.context_encoder.blocks.0",
        "blocks.1": "blocks.0",
        "blocks.2": "blocks.1",
    }
    weights = {places.get(n[:8], n[:8]) + n[8:]: w for n, w in saved["model"].items() if n != "_ema"}
    torch.save({"cfg": config, "model": weights}, tmp_path / "large.pt")
    whole, apart = open_model(path)["model"], open_model(tmp_path / "large.pt")["model"]
    for name in whole:
        assert apart[name].equal(whole[name.replace("teacher.", "backbone.")])

    tuned = {f"w2v_encoder.w2v_model.{n}": w for n, w in weights.items() if ".decoder." not in n}
    tuned |= {"w2v_encoder.proj.weight": torch.randn(6, 32), "w2v_encoder.proj.bias": torch.randn(6)}
    torch.save(
        {"cfg": {"model": {"_name": "wav2vec_ctc", "w2v_args": config}}, "model": tuned}, tmp_path / "ctc.pt"
    )
    (tmp_path / "dict.ltr.txt").write_text("| 1\nA 1\n")
    recogniser = open_model(tmp_path / "ctc.pt")["model"]
    assert "ctc.output.bias" in recogniser and all(
        recogniser[n].equal(whole[n]) for n in whole if n.startswith("backbone.")
    )


def test_dinosr(shared):
    case = load_file(shared / "reference/dinosr.safetensors")
    sizes = {"encoder_layers": 3, "encoder_attention_heads": 4, "conv_pos_groups": 4, "codebook_size": 24}
    shape = {"conv_pos": 19, "conv_pos_stack": 5, "extractor_mode": "layer_norm", "do_normalize": True}
    objective = make_objective(objective="dinosr", conv_grad_scale=1, feature_grad_mult=1, **sizes, **shape)

    def ours(prefix):
        names = [("encoder.pos_conv.*.0", "backbone.encoder.position.convs.*"), *fairseq._SHARED]
        theirs = part(case, prefix)
        found, heads = to_our_names(theirs, names)
        kinds = ("weight", "bias") if heads else ()
        return found | {f"head.{k}": torch.cat([theirs[f"heads.{n}.{k}"] for n in (0, 1)]) for k in kinds}

    teacher = {name.replace("backbone.", "teacher."): w for name, w in ours("teacher.").items()}
    objective.load_state_dict(
        ours("student.") | teacher | {"sums": case["codebook_sums"], "counts": case["codebook_counts"]}
    )
    assert_near(objective.backbone.extract_features(case["waveform"])[0], case["hidden"])
    loss = objective(masked_batch(case["waveform"], case["mask"]), FIRST_PASS)
    assert_near(loss.total, case["loss"])
    loss.total.backward()
    assert_all_near(gradients(objective), ours("grad."))
    assert_teacher_moves(objective, loss.sums, ours("teacher_after."))
    assert_near(objective.sums, case["codebook_sums_after"])
    assert_near(objective.counts, case["codebook_counts_after"])


def test_spidr_heads_read_their_own_layers():
    objective = make_objective(
        objective="dinosr", encoder_layers=3, dinosr_heads="per-layer", encoder_layerdrop=0.99
    )
    batch, outputs, labels = make_batch(objective), [], []
    for layer in objective.backbone.encoder.layers[1:]:
        layer.contract.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    cluster = objective._cluster
    objective._cluster = lambda *arguments: labels.append(cluster(*arguments)) or labels[0]
    loss, mask = objective(batch, FIRST_PASS).total, batch.targets.tensors["time_mask"]
    logits = [objective.head(output[mask])[:, 8 * n : 8 * n + 8] for n, output in enumerate(outputs)]
    each = [F.cross_entropy(logits[n], labels[0][0][..., n].flatten(), reduction="sum") for n in (0, 1)]
    assert_near(loss, sum(each) / 2)


@pytest.mark.parametrize(("frontend", "samples"), [("conv", 16_080), ("fbank", 16_400)])
def test_bestrq_is_the_plain_formula(frontend, samples):
    objective = make_objective(objective="bestrq", frontend=frontend).eval()
    batch = make_batch(objective, samples=samples)
    mask, backbone = batch.targets.tensors["time_mask"], objective.backbone
    hidden = backbone.encode(backbone.embed(batch.waveforms, FIRST_PASS, None, mask), FIRST_PASS, mask)
    terms = []
    for row, mel in enumerate(objective.log_mel(batch.waveforms)):
        mel = F.pad((mel - mel.mean(0)) / mel.std(0, correction=0), (0, 0, 0, -len(mel) % 4))
        for group, stacked in enumerate(mel.reshape(-1, 320)):
            if mask[row, 2 * group]:
                logits = objective.head(hidden[row, 2 * group : 2 * group + 2].mean(0)).chunk(2)
                for scores, projection, codes in zip(
                    logits, objective.projections, objective.codebooks, strict=True
                ):
                    nearest = (F.normalize(stacked @ projection, dim=0) - codes).norm(dim=1).argmin()
                    terms.append(-scores.log_softmax(0)[nearest] / 2)
    assert len(terms) == 2 * batch.targets.count == 2 * 2 * 15  # 60% of 25 groups
    assert_near(objective(batch, FIRST_PASS).total, sum(terms))


def test_data2vec2_masks_are_exact_blocks_and_differ_between_copies():
    mask = make_batch(make_objective(objective="data2vec2", num_masks=8), samples=160_080).targets.tensors[
        "time_mask"
    ]
    assert mask.shape == (16, 500) and mask.sum(1).eq(250).all() and len(mask.unique(dim=0)) == 16
    assert (mask[:, 1:] & mask[:, :-1]).sum() / mask.sum() > 0.7  # Independent frames would give 0.5.


@pytest.mark.parametrize("name", SUCCESSORS)
def test_the_shortest_clip_has_a_finite_loss(name):
    objective = make_objective(objective=name)
    batch = make_batch(objective, rows=1, samples=1360)
    assert batch.targets.count and objective(batch, FIRST_PASS).total.isfinite()


def test_alibi_has_the_published_slopes_for_twelve_heads():
    assert Alibi(12).slopes.log2().tolist() == pytest.approx([*range(-1, -9, -1), -0.5, -1.5, -2.5, -3.5])


@pytest.mark.parametrize("name", ["data2vec2", "dinosr"])
def test_the_teacher_gets_clean_audio_and_the_student_no_masked_frame(name):
    objective = make_objective(
        objective=name, frontend="fbank", dropout=0.3, dropout_input=0.3, fbank_dropout=0.3
    )
    taught, inputs, teach, subsample = (
        [],
        [],
        objective.teacher_layers,
        objective.backbone.frontend._subsample,
    )
    objective.teacher_layers = lambda *arguments: taught.append(teach(*arguments)) or taught[-1]
    objective.backbone.frontend._subsample = lambda mel, *rest: inputs.append(mel) or subsample(mel, *rest)
    first = make_batch(objective)
    for batch in (first, replace(make_batch(objective, seed=1), waveforms=first.waveforms)):
        objective.train()(batch, FIRST_PASS)
    torch.testing.assert_close(*taught, rtol=0, atol=0)
    assert (
        not inputs[0][:, ::2][first.targets.tensors["time_mask"]].any()
        and objective.backbone.frontend.training
    )


def test_codebooks_move_once_from_all_micro_batches():
    whole, split = (make_stepper(objective="dinosr") for _ in range(2))
    batch = make_batch(whole.objective, rows=4)
    halves = [batch.map(lambda tensor, rows=rows: tensor[rows]) for rows in (slice(2), slice(2, 4))]
    idle = replace(batch, targets=replace(batch.targets, count=0))
    for stepper, batches in ((whole, [batch]), (split, [*halves, idle])):
        stepper.accumulate([make_batch(whole.objective, seed=5)], 1, START)  # As of a skipped update.
        stepper.update(batches, batch.targets.count, START, 1)
        assert stepper.objective.counts.eq(1).all()
        stepper.after_update(Progress(1))
    assert_near(split.objective.sums, whole.objective.sums)
    used = split.objective.counts[0] != 1
    assert (split.objective.counts[0][used] - 0.9).sum() == pytest.approx(0.1 * batch.targets.count, abs=0.21)


@pytest.mark.parametrize("optimizer", ["adamw", "scaled-adam"])
def test_dinosr_settles(train, exp, optimizer):
    flags = {
        "objective": "dinosr",
        "optimizer": optimizer,
        "settle_after": 2,
        "save_every_n": 1,
        "max_duration": 3,
    }
    train(max_updates=3, max_keep_size=48_000, **flags)
    first, second, third = (stored(exp / f"checkpoint-{n}.pt")["model"] for n in (1, 2, 3))
    for name in (
        "teacher.encoder.norm.bias",
        "backbone.projection.weight",
        "backbone.frontend.blocks.0.conv.weight",
    ):
        assert not first[name].equal(second[name]) and second[name].equal(third[name])
    assert not any(second[name].equal(third[name]) for name in ("sums", "backbone.encoder.norm.bias"))


def test_a_new_teacher_begins_as_the_source(train, save, exp):
    source = save()
    train(objective="dinosr", init_from=source, max_updates=1, lr=1e-9, max_keep_size=48_000)
    name = "encoder.layers.0.expand.weight"
    assert_near(
        stored(exp / "last.pt")["model"][f"teacher.{name}"], stored(source)["model"][f"backbone.{name}"]
    )


@pytest.mark.parametrize(
    ("name", "dead", "diagnosis"),
    [
        ("bestrq", "projections", "code_perplexity"),
        ("bestrq", "head.weight", "prediction_perplexity"),
        ("data2vec2", "teacher.encoder.layers.1.contract.weight", "target_deviation"),
        ("data2vec2", "decoder.projection.weight", "prediction_deviation"),
        ("dinosr", "teacher.encoder.layers.1.contract.weight", "code_perplexity"),
        ("dinosr", "head.weight", "prediction_perplexity"),
    ],
)
def test_a_collapse_is_diagnosed(name, dead, diagnosis):
    def judge():
        loss = objective(batch := make_batch(objective), FIRST_PASS)
        sums = loss.statistics | {"loss": (loss.total, batch.targets.count)}
        means = {key: np.asarray(total.detach().double() / count) for key, (total, count) in sums.items()}
        return objective.collapse(objective.metrics(means, START))

    objective = make_objective(objective=name)
    objective.backbone.mask_vector.data.zero_()  # Untrained, it would outweigh what the frames hold.
    assert judge() is None
    objective.state_dict()[dead].zero_()
    assert diagnosis in judge()


def test_each_has_its_metrics_and_verdicts(cli, train, tmp_path):
    for name in SUCCESSORS:
        train(tmp_path / name, objective=name, max_updates=2, max_keep_size=48_000)
    assert metrics(tmp_path / "data2vec2", "valid")[0]["target_deviation"] > 0.5
    cli("report", tmp_path)
    for run in find_runs([tmp_path]):
        checks = {verdict.check for verdict in health.judge(run)}
        assert "Collapse" in checks
        assert ("Codebook" in checks) == (run.name in ("bestrq", "dinosr"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"objective": "data2vec2", "position_bias": "gated"}, "--position-bias gated"),
        ({"objective": "dinosr", "target_layers": 3}, "has only 2"),
        ({"objective": "bestrq", "mask_length": 5}, "--mask-length"),
        ({"objective": "bestrq", "num_masks": 2}, "needs --objective data2vec2"),
        ({"encoder": "zipformer", "position_bias": "gated"}, "needs --encoder transformer"),
    ],
)
def test_what_cannot_work_is_refused(train, flags, cause):
    assert cause in train(fails=True, **flags).err


@pytest.mark.parametrize(
    ("name", "rates", "millions"),
    [
        ("data2vec2", {8000: 7.5e-4, 106_000: 7.5e-4 * (1 + math.sqrt(0.5)) / 2, 400_000: 0}, 93.2),
        ("dinosr", {0: 5e-6, 12_000: 5e-4, 200_000: 5e-4, 300_000: 5e-5, 400_000: 5e-6}, 93.2),
        ("bestrq", {12_499: 4e-4, 99_999: 4e-4}, 94.4),
        ("wavlm", {32_000: 5e-4}, 94.4),
    ],
)
def test_base_has_the_published_rates_and_size(name, rates, millions):
    model = Defaults.of({"objective": name}).run.model
    found = {update: model.optimizer.lr * model.scheduler.factor(Progress(update)) for update in rates}
    assert found == pytest.approx(rates)
    with torch.device("meta"):
        assert round(sum(p.numel() for p in model.backbone.build().parameters()) / 1e6, 1) == millions


def test_vectors_can_be_spared_the_decay():
    stepper = make_stepper(decay_vectors=False, weight_decay=0.5, lr=1, lr_mult=("head=0.5",))
    before = {name: p.detach().clone() for name, p in stepper.parameters.items()}
    stepper.clip_and_step(stepper.finish_gradients(), 1)
    for name, factor in (
        ("backbone.norm.weight", 1),
        ("backbone.projection.weight", 0.5),
        ("head.embeddings", 0.75),
    ):
        assert_near(stepper.parameters[name], factor * before[name])

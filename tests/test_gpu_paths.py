"""What only a GPU would run: its arithmetic on the CPU, and its traffic on the `meta` device."""

import pickle
import time

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from kit import FIRST_PASS, assert_near, gradients, make_batch, make_objective

from benchmarks.gpu.jobs import plan_jobs
from benchmarks.gpu.lanes import Job, run_jobs
from earful.audio.inspection import clips_of
from earful.batch import Batch, Transcript
from earful.inference import Inference, InferenceConfig
from earful.runtime.device import tune
from earful.text.vocabulary import Vocabulary

CPU, META = torch.device("cpu"), torch.device("meta")


def as_on_a_gpu(monkeypatch):
    for module in ("layers.convolution", "inference"):
        monkeypatch.setattr(f"earful.{module}.has_tensor_cores", lambda device: True)


def record(monkeypatch, owner, name, describe):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(describe(*a)) or original(*a, **k))
    return calls


@pytest.mark.parametrize(("width", "groups", "padded"), [(96, 2, 64), (160, 2, 128), (20, 4, 8), (64, 1, 64)])
def test_padded_groups_and_taps_change_no_result(monkeypatch, width, groups, padded):
    objective = make_objective(encoder_embed_dim=width, conv_pos_groups=groups, conv_abs_limit=0.5)
    objective.backbone.frontend.blocks[0].norm.bias.data.normal_()
    objective.backbone.encoder.position.bias.data.normal_()
    batch = make_batch(objective)
    (plain := objective(batch, FIRST_PASS).total).backward()
    expected = gradients(objective)
    objective.zero_grad()

    as_on_a_gpu(monkeypatch)
    kernels = record(monkeypatch, F, "conv2d", lambda x, weight, *_: weight.shape[:2])
    products = record(monkeypatch, torch.Tensor, "__matmul__", lambda x, y: (x.dtype, *y.shape[1:]))
    (loss := objective(batch, FIRST_PASS).total).backward()
    assert kernels[-1] == (groups * padded, padded) and (torch.float32, 16, 16) in products
    assert_near(loss, plain)
    for name, gradient in gradients(objective).items():
        assert_near(gradient, expected[name], name)


def test_the_large_front_end_begins_with_a_product_of_16_taps(monkeypatch):
    frontend = make_objective(extractor_mode="layer_norm", conv_bias=True).backbone.frontend
    audio, first = torch.randn(2, 4003), list(frontend.blocks[0].conv.parameters())
    plain = frontend(audio, None, FIRST_PASS).features
    as_on_a_gpu(monkeypatch)
    taps = record(monkeypatch, F, "linear", lambda x, weight, bias: weight.size(1))
    padded = frontend(audio, None, FIRST_PASS).features
    assert taps == [16]
    results = ([y, *torch.autograd.grad(y.square().sum(), first)] for y in (padded, plain))
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_attention_avoids_cudnn():
    tune(torch.device("cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    for number, samples in enumerate([*range(32_000, 20_000, -500), 100]):
        soundfile.write(tmp_path / f"{number:02}.wav", 0.1 * rng.standard_normal(samples), 16_000)
    with clips_of(sorted(map(str, tmp_path.glob("*.wav")))) as clips:
        yield clips


def inference(backbone, device, **flags):
    return Inference(backbone.eval(), InferenceConfig(max_duration=4.5, **flags), device, chunk_seconds=40)


def test_inference_on_the_grid_has_few_shapes_and_the_same_features(files, monkeypatch):
    backbone = make_objective().backbone
    lengths = record(monkeypatch, backbone, "extract_features", lambda audio, *_: audio.size(1))
    expected, exact = list(inference(backbone, CPU).features(files)), set(lengths)
    lengths.clear()
    as_on_a_gpu(monkeypatch)
    for ours, theirs in zip(
        inference(backbone, CPU, precision="fp32").features(files), expected, strict=True
    ):
        assert_near(ours, theirs)
    assert len(set(lengths)) <= 6 < len(exact) and all(length % 320 == 80 for length in lengths)


def test_a_batch_that_overflows_fp16_is_run_again(files, monkeypatch):
    backbone = make_objective().backbone
    backbone.frontend.blocks[1].conv.weight.data *= 1e6
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr("earful.inference.choose_dtype", lambda precision, device: torch.float16)
    for precision, finite in (("fp16", False), ("auto", True)):
        assert (
            next(inference(backbone, CPU, precision=precision).features(files[:1])).isfinite().all() == finite
        )


@pytest.mark.parametrize("model", [{}, {"encoder": "zipformer", "frontend": "fbank"}])
def test_inference_never_waits_for_the_device(files, model):
    features = list(inference(make_objective(**model).backbone, META, precision="fp32").features(files[-4:]))
    assert [len(frames) for frames in features] == [66, 65, 63, 0] and features[0].is_meta


@pytest.mark.parametrize("model", [{}, {"encoder": "zipformer", "frontend": "fbank"}])
def test_a_fine_tuning_step_waits_only_within_its_losses(model, monkeypatch):
    def loss(scores, *others, **_):
        calls.append(len(scores))
        assert all(part.is_meta for part in others if isinstance(part, torch.Tensor))
        return scores.sum()

    calls = []
    monkeypatch.setattr("earful.objectives.recognition.transducer.rnnt_loss", loss)
    monkeypatch.setattr("earful.objectives.recognition.ctc.ctc_loss", loss)
    flags = {"objective": "recognition", "use_transducer": True, "mask_channel_prob": 0.2, **model}
    recogniser = make_objective(Vocabulary.of_characters(["DO RE"]), **flags).to(META)
    said = [Transcript(samples, [1, 2, 3][: samples // 3000], "") for samples in (9000, 7000, 4000)]
    batch = Batch(
        torch.zeros(3, 9000), recogniser.target_drawer()(np.zeros((3, 9000)), said, np.random.default_rng(0))
    )
    recogniser(batch.map(lambda part: part.to(META)), FIRST_PASS).total.backward()
    assert calls == [3, 27]  # One joint for all three utterances.
    assert all(p.grad.is_meta for p in recogniser.transducer.parameters())


def test_every_job_of_the_gpu_script_can_be_sent_to_a_process(tmp_path):
    jobs = pickle.loads(pickle.dumps(plan_jobs(CPU, 80, None, tmp_path)))
    assert jobs and not any(job.work.func.__module__.endswith("__main__") for job in jobs)


def finishes(alone):
    with alone():
        print("* timed")


def fails(alone):
    with alone():
        raise ValueError("the cause")


def hangs(alone):
    time.sleep(999)


@pytest.mark.slow
def test_the_jobs_of_the_gpu_script_end_in_time_whatever_they_do(tmp_path):
    jobs = [
        Job("hangs", hangs, 2),
        Job("finishes", finishes, 1),
        Job("fails", fails, 1),
        Job("large", finishes, 3),
    ]
    endings = run_jobs(jobs, memory=4, lanes=3, seconds=25, folder=tmp_path)
    assert [ending.split()[0] for ending in endings.values()] == ["cut", "done", "FAILED", "not"]
    assert (tmp_path / "1").read_text() == "* timed\n" and "the cause" in (tmp_path / "2").read_text()

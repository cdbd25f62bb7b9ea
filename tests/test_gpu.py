"""benchmarks/gpu.sh runs these. Most need only torch, torchaudio, transformers and pytest."""

from functools import partial

import pytest
import torch
from kit import (
    OBJECTIVES,
    START,
    assert_near,
    assert_same_weights,
    gradients,
    make_batch,
    make_stepper,
    metrics,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from earful.runtime.launch import launch
from earful.runtime.world import Place, connect, join, leave
from earful.training.compile import compile_model

pytestmark = pytest.mark.gpu
ENCODERS = ["transformer", "conformer", "zipformer"]
ONE_STACK = {"encoder": "zipformer", "downsampling_factor": (2,), "encoder_dim": (16,)}


def first_gradients(stepper):
    batch = make_batch(stepper.objective)
    stepper.accumulate([batch], batch.targets.count, START)
    return {name: gradient.cpu() for name, gradient in gradients(stepper.objective).items()}


def test_cuda_gives_the_gradients_of_the_cpu():
    expected, stepper = first_gradients(make_stepper()), make_stepper("cuda")
    for name, gradient in first_gradients(stepper).items():
        assert_near(gradient, expected[name], name, relative=1e-2, absolute=1e-4)  # TF32 has 10 bits.


@pytest.mark.parametrize("changes", [{"precision": "fp16", "objective": "wav2vec2"}, ONE_STACK])
def test_compiled_graphs_pass_the_check_and_serve_other_lengths(changes):
    stepper = make_stepper("cuda", compile=True, **changes)
    sample, *shapes = (make_batch(stepper.objective, rows, 32_000 // rows) for rows in (2, 4, 3))
    compile_model(stepper, sample, iter(shapes), START, cache=None)
    batch = make_batch(stepper.objective, 5, 20_000)
    with torch.profiler.profile() as profiler:
        stepper.update([batch], batch.targets.count, START, 1)
    names = {event.name for event in profiler.events()}
    assert "CompiledFunctionBackward" in names and "aten::linear" not in names


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_updates_lower_the_loss(encoder, objective, precision):
    stepper = make_stepper("cuda", encoder=encoder, objective=objective, precision=precision, lr=3e-3)
    batch = make_batch(stepper.objective)
    losses = [
        stepper.update([batch], batch.targets.count, START, 0.3).statistics[0]["loss"][0] for _ in range(60)
    ]
    assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_step_uses_flash_attention_and_never_waits(encoder):
    stepper = make_stepper("cuda", encoder=encoder, precision="bf16", attention_dropout=0.1, clip_norm=1.0)
    batch = make_batch(stepper.objective).map(torch.Tensor.pin_memory)
    assert stepper.update([batch], batch.targets.count, START, 1).applied
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            stepper.accumulate([batch], batch.targets.count, START)
            stepper.clip_and_step(stepper.finish_gradients(), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nccl_on_one_rank_changes_no_gradient(tmp_path):
    stepper = make_stepper(
        world=connect(Place(rendezvous=(tmp_path / "meet").as_uri()), torch.device("cuda", 0))
    )
    torch.testing.assert_close(
        first_gradients(stepper), first_gradients(make_stepper("cuda")), rtol=1e-3, atol=1e-5
    )
    leave(stepper.world)


def save_gradients(path, place):
    stepper = make_stepper(world=(world := join(place)), encoder_layerdrop=0.3)
    batches = [make_batch(stepper.objective, samples=8000 * seed, seed=seed) for seed in (1, 2, 3, 4)]
    stepper.accumulate(
        batches[world.rank :: world.size], sum(batch.targets.count for batch in batches), START
    )
    if world.is_main:
        torch.save(gradients(stepper.objective), path)
    leave(world)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_gradients_of_one(tmp_path):
    for ranks in (1, 2):
        launch(partial(save_gradients, tmp_path / str(ranks)), ranks, None)
    torch.testing.assert_close(torch.load(tmp_path / "2"), torch.load(tmp_path / "1"), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_learns_and_resumes(train, exp, objective, precision):
    for epochs in (8, 16):
        assert "on cuda" in train(objective=objective, precision=precision, num_epochs=epochs).out
    valid = metrics(exp, "valid")
    assert valid[-1]["loss"] < valid[0]["loss"]


@pytest.mark.parametrize("changes", [{"dropout": 0.1}, {"objective": "wav2vec2"}, ONE_STACK])
def test_a_deterministic_run_resumes_exactly(train, exp, tmp_path, changes):
    flags = {"deterministic": True, "precision": "auto", **changes}
    train(tmp_path / "whole", max_updates=8, **flags)
    for updates in (3, 8):
        train(max_updates=updates, **flags)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")


def test_a_deterministic_recogniser_of_the_base_preset_sizes_itself_and_decodes(finetune, cli, corpus, exp):
    flags = {
        "preset": "base",
        "max_duration": None,
        "compile": False,
        "precision": "auto",
        "deterministic": True,
    }
    assert "Chose --max-duration" in finetune(use_ctc=1, use_transducer=1, max_updates=2, **flags).out
    cuts = corpus / "transcribed/audio_cuts_train.jsonl.gz"
    for head in ("ctc", "transducer"):
        assert "WER" in cli("decode", "--exp-dir", exp, "--cuts", cuts, "--head", head).out

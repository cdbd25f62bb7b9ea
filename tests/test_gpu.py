"""benchmarks/gpu.sh runs these. All but the last need only torch, torchaudio, transformers and pytest."""

from functools import partial

import pytest
import torch
from kit import (
    OBJECTIVES,
    assert_near,
    gradients,
    make_batch,
    make_objective,
    make_stepper,
    metrics,
    settings,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from earful.build import build_optimizer
from earful.training.launch import launch
from earful.training.step import StepConfig, Stepper
from earful.training.world import join, leave

pytestmark = pytest.mark.gpu
ENCODERS = ["transformer", "zipformer"]


def first_gradients(stepper):
    batch = make_batch(stepper.objective)
    stepper.accumulate([batch], batch.targets.count)
    return {name: gradient.cpu() for name, gradient in gradients(stepper.objective).items()}


def test_cuda_gives_the_gradients_of_the_cpu():
    expected, stepper = first_gradients(make_stepper()), make_stepper("cuda")
    for name, gradient in first_gradients(stepper).items():
        assert_near(gradient, expected[name], name, relative=1e-2, absolute=1e-4)  # TF32 has 10 bits.


@pytest.mark.parametrize("encoder", ENCODERS)
def test_compiled_blocks_give_the_same_gradients(encoder):
    eager, compiled = (
        first_gradients(make_stepper("cuda", encoder=encoder, compile=on)) for on in (False, True)
    )
    for name, gradient in compiled.items():
        assert_near(gradient, eager[name], name, relative=1e-2, absolute=1e-4)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_updates_lower_the_loss(encoder, objective, precision):
    stepper = make_stepper("cuda", encoder=encoder, objective=objective, precision=precision, lr=3e-3)
    batch = make_batch(stepper.objective)
    losses = [stepper.update([batch], batch.targets.count, 0.3).statistics[0]["loss"][0] for _ in range(60)]
    assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_step_uses_flash_attention_and_never_waits(encoder):
    stepper = make_stepper("cuda", encoder=encoder, precision="bf16", attention_dropout=0.1, clip_norm=1.0)
    batch = make_batch(stepper.objective).map(torch.Tensor.pin_memory)
    assert stepper.update([batch], batch.targets.count, 1).applied
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            stepper.accumulate([batch], batch.targets.count)
            stepper.apply(stepper.gradient_norm(), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def save_gradients(path, place):
    world, values = join(place), settings(encoder_layerdrop=0.3)
    stepper = Stepper(
        StepConfig.from_values(values), make_objective(**values), build_optimizer(values), world
    )
    batches = [make_batch(stepper.objective, samples=8000 * seed, seed=seed) for seed in (1, 2, 3, 4)]
    stepper.accumulate(batches[world.rank :: world.size], sum(batch.targets.count for batch in batches))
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

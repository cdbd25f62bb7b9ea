import pytest
import torch
from kit import OBJECTIVES, assert_near, gradients, make_batch, make_stepper, metrics

pytestmark = pytest.mark.gpu


def test_cuda_gives_the_gradients_of_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results = []
    for device in ("cpu", "cuda"):
        stepper = make_stepper(device)
        batch = make_batch(stepper.objective)
        stepper.accumulate([batch], batch.targets.count)
        results.append(gradients(stepper.objective))
    for name, expected in results[0].items():
        assert_near(results[1][name].cpu(), expected, name, relative=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_learns_and_resumes(train, exp, objective, precision):
    for epochs in (8, 16):
        assert "on cuda" in train(objective=objective, precision=precision, num_epochs=epochs).out
    valid = metrics(exp, "valid")
    assert valid[-1]["loss"] < valid[0]["loss"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_losses_of_one(train, tmp_path):
    losses = []
    for world_size in (1, 2):
        exp = tmp_path / str(world_size)
        train(exp, world_size=world_size, accum_grad=4 // world_size, max_updates=10, encoder_layerdrop=0.3)
        losses.append([line["loss"] for line in metrics(exp, "train")])
    assert losses[1] == pytest.approx(losses[0], abs=1e-2)

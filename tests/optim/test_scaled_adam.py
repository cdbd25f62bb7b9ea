import copy

import pytest
import torch
from kit import START, assert_near, make_batch, make_stepper
from safetensors.torch import load_file

from earful.optim.scaled_adam import ScaledAdam, ScaledAdamConfig
from earful.optim.schedule import Eden
from earful.progress import Progress


def optimizer_for(tensors, **changes):
    parameters = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in tensors.items()}
    return parameters, ScaledAdam(ScaledAdamConfig(**changes), [parameters])


def step(parameters, optimizer, gradients):
    for name, parameter in parameters.items():
        parameter.grad = gradients[name].clone()
    optimizer.step()


def random_tensors(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"scalar": (), "vector": (7,), "block": (256,), "matrix": (30, 20)}
    return {name: scale * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def test_icefall_scaled_adam_and_eden(shared):
    case = load_file(shared / "reference/scaled-adam.safetensors")
    parameters, optimizer = optimizer_for({k[8:]: v for k, v in case.items() if k.startswith("initial.")})
    eden = Eden(lr_batches=100, lr_epochs=3, warmup_batches=20)
    for t in range(130):
        rate = optimizer.param_groups[0]["lr"] = 0.045 * eden.factor(Progress(updates=t, epochs=t // 50))
        assert rate == pytest.approx(case["lr"][t].item(), rel=1e-6)
        step(parameters, optimizer, {name: case[f"grad.{name}"][t] for name in parameters})
        for name, parameter in parameters.items():
            assert_near(parameter, case[f"after.{name}"][t], f"{name} at step {t}", absolute=0)


def test_the_first_step_is_proportional_to_each_tensors_rms():
    start, gradients = random_tensors(0, scale=0.3), random_tensors(1)
    parameters, optimizer = optimizer_for(start)
    step(parameters, optimizer, gradients)
    for name, parameter in parameters.items():
        size = 0.1 if name == "scalar" else start[name].square().mean().sqrt()
        assert_near(parameter - start[name], -0.1 * 0.045 * size * gradients[name].sign(), name)


def test_packing_keeps_tensors_apart():
    together = optimizer_for(random_tensors(0), clipping_scale=0)
    apart = [optimizer_for({name: tensor}, clipping_scale=0) for name, tensor in random_tensors(0).items()]
    for seed in range(1, 14):
        for run in (together, *apart):
            step(*run, random_tensors(seed))
    torch.testing.assert_close(
        together[0], {name: p for parameters, _ in apart for name, p in parameters.items()}
    )


def test_a_spike_is_clipped_to_a_multiple_of_the_median():
    runs = [optimizer_for(random_tensors(0)) for _ in range(2)]
    for run, spike in zip(runs, (1e3, 1e6), strict=True):
        for seed in range(1, 20):
            step(*run, random_tensors(seed, scale=spike if seed == 15 else 1))
    torch.testing.assert_close(runs[0][0], runs[1][0])


def test_loaded_state_continues_exactly():
    first = optimizer_for(random_tensors(0))
    for seed in range(1, 15):
        step(*first, random_tensors(seed))
    second = optimizer_for({name: p.detach() for name, p in first[0].items()})
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    for seed in range(15, 30):
        for run in (first, second):
            step(*run, random_tensors(seed, scale=seed))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)


def test_working_in_parts_changes_nothing(monkeypatch):
    results = []
    for rows in (3, 10**6):
        monkeypatch.setattr("earful.optim.scaled_adam._ROWS_IN_CACHE", rows)
        stepper = make_stepper(encoder="zipformer")
        for seed in range(5):
            stepper.update([make_batch(stepper.objective, samples=4000, seed=seed)], 10, START, 1)
        results.append(stepper.objective.state_dict())
    torch.testing.assert_close(*results)

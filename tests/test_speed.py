"""What makes a step fast, as far as it shows without a clock or a GPU."""

import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from kit import ROOT, START, assert_near, make_batch, make_stepper, metrics

from earful.data.loader import Loader
from earful.layers.linear import Linear
from earful.training.step import Stepper


def test_pretraining_attention_qualifies_for_the_flash_kernel(monkeypatch):
    calls, attention = [], F.scaled_dot_product_attention

    def spy(query, key, value, attn_mask, dropout_p):
        calls.append((attn_mask, dropout_p, {(part.dim(), part.stride(-1)) for part in (query, key, value)}))
        return attention(query, key, value)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    stepper = make_stepper("meta", attention_dropout=0.1)
    stepper.accumulate([make_batch(stepper.objective)], 1, START)
    assert calls == [(None, 0.1, {(4, 1)})] * 2


def test_a_large_linear_map_is_the_plain_one():
    linear, x = Linear(512, 600), torch.randn(2, 7, 512, requires_grad=True)
    ours, plain = linear(x), F.linear(x, linear.weight, linear.bias)
    assert_near(ours, plain)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), (x, linear.weight)) for y in (ours, plain)), strict=True
    ):
        assert_near(*pair)


def test_the_log_has_the_data_wait(train, exp, monkeypatch):
    """On a made-up clock, reading a micro-batch takes 1 s in update 1, 2 s in update 2, and so on."""
    now, loads, load, update = [0], count(1), Loader._load, Stepper.update
    monkeypatch.setattr("earful.training.metrics.time", SimpleNamespace(monotonic=lambda: sum(now)))
    monkeypatch.setattr(Loader, "_load", lambda *arguments: now.append(next(loads)) or load(*arguments))
    monkeypatch.setattr(Stepper, "update", lambda *arguments: now.append(3) or update(*arguments))
    assert "data wait 40%" in train(max_updates=3, num_workers=0).out
    assert [line["data_wait"] for line in metrics(exp, "train")] == [1 / 4, 2 / 5, 3 / 6]


def test_bench_projects_a_run(cli):
    flags = ("bench", "--preset", "tiny", "--rounds", 1, "--corpus-hours", 1, "--clip-duration", 2.1)
    out = cli(*flags, "--world-size", 4, "--update-duration", 128, "--num-epochs", 10).out
    assert "7 × 2.1 s" in out and "--accum-grad 2 on each of 4" in out and "for 310 updates" in out
    cropped = cli(*flags, "--max-sample-size", 16_080, "--num-epochs", 10).out
    assert "15 × 1.0 s" in cropped and "for 1,150 updates" in cropped
    ended = cli(*flags, "--num-epochs", 100, "--final-lr-factor", 0).out
    assert "for 1,500 updates" in ended
    assert "no flag --exp-dir" in cli(*flags, "--exp-dir", "x", fails=True).err


@pytest.mark.slow
def test_the_gpu_tests_and_benchmarks_load_on_a_bare_machine():
    absent = "lhotse soundfile soxr av sklearn sentencepiece tensorboard kaldialign rapidfuzz"
    program = f"""import sys, pytest
sys.modules.update(dict.fromkeys({absent.split()}))
import benchmarks.gpu.__main__, benchmarks.memory, benchmarks.step
sys.exit(pytest.main(["--collect-only", "tests/test_gpu.py"]))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

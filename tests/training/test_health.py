"""The health checks, in this process. test_faults.py has them with several ranks."""

import shutil

import pytest
import torch
from kit import START, make_batch, make_stepper, metrics

from earful.models.transformer.encoder import Transformer, TransformerLayer
from earful.training.diagnostics import diagnostics_table


def test_fp16_skips_and_counts_overflows_until_the_scale_fits(train, exp, monkeypatch):
    monkeypatch.setattr("earful.training.step.LossScale.__init__.__defaults__", (2.0**24, 0))
    result = train(
        precision=None, use_fp16=True, max_updates=2, max_duration=0.5, max_nonfinite=2, inf_check=True
    )
    last = metrics(exp, "train")[-1]
    assert last["skipped"] > 2 and last["loss_scale"] == 2.0 ** (24 - last["skipped"])
    assert "backward pass of backbone." in result.out


def test_diagnostics_in_fp16_agree_with_fp32():
    tables = []
    for precision in ("fp32", "fp16"):
        stepper = make_stepper(precision=precision)
        rows = diagnostics_table(stepper, [make_batch(stepper.objective, samples=4000)], START).splitlines()[
            2:
        ]
        tables.append({name: cells for name, *cells in map(str.split, rows)})
    exact, half = ([float(cell) for cell in table["backbone.encoder.layers.0.qkv"]] for table in tables)
    assert len(exact) == 8 and half == pytest.approx(exact, rel=0.05)


def test_print_diagnostics_trains_nothing(train, exp):
    assert "backbone.frontend.blocks.0" in train(print_diagnostics=True).out
    assert not exp.exists()


def test_a_parameter_that_never_gets_a_gradient_is_named(train, monkeypatch):
    build = Transformer.__init__

    def with_a_spare(self, *arguments):
        build(self, *arguments)
        self.spare = torch.nn.Parameter(torch.ones(3))

    monkeypatch.setattr(Transformer, "__init__", with_a_spare)
    assert " backbone.encoder.spare.\n" in train(max_updates=20, encoder_layerdrop=0.3).err


def test_the_sanity_check_runs_out_of_memory_before_the_first_update(train, exp, monkeypatch):
    forward = TransformerLayer.forward

    def small_device(self, x, *others):
        if x.size(1) > 900:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(self, x, *others)

    monkeypatch.setattr(TransformerLayer, "forward", small_device)
    flags = {"sanity_check": True, "max_sample_size": 400_000, "max_updates": 1}
    assert "--max-duration" in train(max_duration=30, fails=True, **flags).err
    assert not (exp / "last.pt").exists()
    train(max_duration=10, **flags)
    assert (exp / "last.pt").exists()


def test_unreadable_files_are_skipped_up_to_the_budget(train, cli, corpus, tmp_path):
    shutil.copytree(corpus / "audio", tmp_path / "audio")
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path / "manifests")
    flags = {"manifest_dir": tmp_path / "manifests"}
    (tmp_path / "audio/clip03.wav").unlink()
    (tmp_path / "audio/clip12.wav").write_text("overwritten")
    warnings = train(num_epochs=2, max_unreadable=2, **flags).err
    assert warnings.count("clip03.wav") == warnings.count("clip12.wav") == 1
    assert "--max-unreadable 1" in train(num_epochs=3, max_unreadable=1, fails=True, **flags).err
    shutil.rmtree(tmp_path / "audio")
    assert "earful prepare" in train(dry_run=True, fails=True, **flags).err
    assert "--max-unreadable 100" in train(tmp_path / "new", max_updates=999, fails=True, **flags).err

"""--device, --deterministic and --num-workers, on machines that are made up."""

import os

import pytest
import torch
from kit import assert_same_weights

from earful import UserError
from earful.runtime.device import uses_gpu
from earful.runtime.environment import configure_torch
from earful.runtime.world import Place
from earful.training.step import Stepper


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(name, driver, capability, cuda="13.0", available=False):
        answers = {"name": name, "driver_version": driver, "compute_cap": capability}
        cases = "".join(f"*={field}) echo {text};; " for field, text in answers.items() if text)
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\ncase "$1" in {cases}*) exit 2;; esac\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for function, answer in {
            "is_available": available,
            "device_count": 1,
            "get_arch_list": ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"],
            "get_device_name": name,
            "get_device_capability": capability and tuple(map(int, capability.split("."))),
        }.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    return install


@pytest.mark.parametrize(
    ("gpu", "remedy"),
    [
        (("A100", "535.104.05", "8.0"), "pip install torch==2.11.0+cu126 torchaudio==2.11.0+cu126"),
        (("B200", "570.86", "10.0"), "whl/cu128"),
        (("V100", "580.65", "7.0", "13.0", True), "whl/cu126"),
        (("H100", "580.65", "9.0", None), "whl/cu130"),
        (("P100", "470.57", None), "driver to 580"),
        (("H100", "580.65", "9.0"), "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(machine, train, exp, gpu, remedy):
    machine(*gpu)
    message = train(max_updates=1, fails=True).err
    assert gpu[0] in message and remedy in message and "--device cpu" in message and not exp.exists()
    assert not uses_gpu("cpu")


@pytest.mark.parametrize("capability", ["7.5", "8.9", "9.0", "13.0"])
def test_a_gpu_that_has_kernels_is_used(machine, capability):
    machine("GPU", "580.65", capability, available=True)
    assert uses_gpu("auto") and uses_gpu("cuda")


def test_a_hidden_gpu_is_left_alone(machine, monkeypatch):
    machine("A100", "535.104.05", "8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not uses_gpu("auto")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        uses_gpu("cuda")


def test_every_command_that_runs_a_model_takes_the_flag(cli, finetune, train, corpus, exp, tmp_path):
    assert "on cpu" in finetune(max_updates=1, device="cpu").out
    model, clip = ("--checkpoint", exp / "last.pt"), corpus / "audio/clip00.wav"
    labels = ("label", "--manifest-dir", corpus / "manifests", "--label-dir", tmp_path / "labels")
    for command in (
        ("pretrain",),
        ("finetune",),
        ("bench",),
        (*labels, *model),
        ("decode", *model, "--cuts", corpus / "transcribed/audio_cuts_train.jsonl.gz"),
        ("transcribe", exp / "last.pt", clip),
        ("extract", clip, *model, "--out-dir", tmp_path),
    ):
        assert "--device cuda" in cli(*command, "--device", "cuda", fails=True).err
    assert "--device has no effect" in cli(*labels, "--device", "cuda", fails=True).err


@pytest.mark.parametrize("run", ["train", "finetune"])
def test_deterministic_algorithms_hold_for_the_run_alone(request, run, exp, tmp_path, monkeypatch):
    seen, update = [], Stepper.update
    monkeypatch.setattr(
        Stepper,
        "update",
        lambda *args: seen.append(torch.are_deterministic_algorithms_enabled()) or update(*args),
    )
    request.getfixturevalue(run)(max_updates=1, deterministic=True)
    request.getfixturevalue(run)(tmp_path / "plain", max_updates=1)
    assert seen == [True, False] and "CUBLAS_WORKSPACE_CONFIG" in os.environ
    assert_same_weights(exp / "last.pt", tmp_path / "plain/last.pt")


@pytest.mark.parametrize(
    ("allowed", "place", "variables", "readers"),
    [
        (64, Place(), {}, 8),
        (48, Place(0, 8, 0, 8, "file://"), {}, 5),
        (2, Place(), {}, 2),
        (6, Place(0, 8, 0, 8), {"SLURM_CPUS_PER_TASK": "6"}, 5),
        (64, Place(0, 8, 0, 8), {"SLURM_CPUS_PER_TASK": "4"}, 3),
        (64, Place(0, 8, 0, 8), {"SLURM_CPUS_PER_TASK": "40", "RANK": "0"}, 4),
    ],
)
def test_workers_follow_the_cores_of_a_rank(monkeypatch, allowed, place, variables, readers):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert place.readers() == readers


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {"PYTORCH_ALLOC_CONF", "GOMP_SPINCOUNT"}),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, {"GOMP_SPINCOUNT"}),
        ({"PYTORCH_ALLOC_CONF": "", "OMP_WAIT_POLICY": "active"}, set()),
    ],
)
def test_the_users_settings_of_the_allocator_and_of_openmp_stay(monkeypatch, given, added):
    monkeypatch.setattr(os, "environ", dict(given))
    configure_torch()
    assert given.items() <= os.environ.items() and os.environ.keys() - given.keys() == added

"""The shell scripts and the installed package, as a user meets them."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from kit import ROOT, metrics


def run(*command, cwd, status=0, **variables):
    environment = os.environ | variables
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stage 99", "no stage 99"),
        ("--stage two", "whole numbers"),
        ("--stage 1 --stop-stage 0", "nothing would run"),
        ("--corpus", "needs a value"),
        ("--corpus nowhere", "is not a folder"),
        ("--max-updates 5", "--max-updates is not an option"),
    ],
)
@pytest.mark.parametrize("script", ["run.sh", "prepare.sh"])
def test_scripts_explain_mistakes(tmp_path, script, arguments, message):
    assert message in run(ROOT / script, *arguments.split(), cwd=tmp_path, status=1)


def test_help_lists_the_stages(tmp_path):
    assert "1  pretrain HuBERT" in run(ROOT / "run.sh", "--help", cwd=tmp_path)
    assert "1  cluster MFCC" in run(ROOT / "prepare.sh", "--help", cwd=tmp_path)


@pytest.mark.slow
def test_every_stage_runs_from_another_folder_and_finished_work_is_skipped(tmp_path):
    def stage(number, *flags):
        selection = ["--data-dir", "d a", "--exp-dir=e x", "--stage", number, "--stop-stage", number]
        return run(ROOT / "run.sh", *selection, *flags, cwd=tmp_path)

    for number in (1, 2, 3):
        stage(number, "--max-updates", 3)
    stage(4, "--fit-duration", 60)
    for number in (5, 6):
        stage(number, "--max-updates", 3)
    summary = stage(7).partition("== Results on the sample (synthetic speech)")[2]
    for name in ("hubert", "wav2vec2", "zipformer", "hubert-iter2"):
        assert metrics(tmp_path / "e x" / name, "valid")[-1]["update"] == 3
        assert f"{name}/last.pt" in summary
    assert "finetune/decode/test-ctc-greedy_search" in summary
    assert "e x/report.html" in summary
    assert stage(0).count("up to date") == 3
    assert "Saved" not in stage(1, "--max-updates", 3)


@pytest.mark.slow
def test_a_signal_to_the_script_stops_the_trainer_and_the_data_stays(corpus, tmp_path):
    shutil.copytree(corpus / "audio", tmp_path / "audio")
    command = [ROOT / "run.sh", "--corpus=audio", "--data-dir=data", "--exp-dir=exp", "--preset=tiny"]
    status = tmp_path / "exp/hubert/status"
    for _ in range(2):
        script = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        while not status.exists() or status.read_text() != "running\n":
            assert script.poll() is None
            time.sleep(0.1)
        script.terminate()
        assert script.wait(timeout=60) == 0 and status.read_text() == "stopped\n"
        output, _ = script.communicate()
        (tmp_path / "audio/clip03.wav").unlink(missing_ok=True)
    assert "Keeping" in output and "Resuming" in output and "stage 2" not in output


@pytest.mark.slow
def test_the_small_zipformer_gets_normalised_labels_and_goes_on_from_its_first_iteration(corpus, tmp_path):
    recipe = [ROOT / "run.sh", f"--corpus={corpus}/audio", "--data-dir=data", "--exp-dir=exp"]
    recipe += ["--encoder=zipformer", "--frontend=fbank"]
    run(*recipe, "--stage=3", "--stop-stage=3", "--max-updates=1", "--num-heads=1", cwd=tmp_path)
    script = subprocess.Popen([*recipe, "--stage=4"], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    status = tmp_path / "exp/zipformer-iter2-fbank/status"
    while not status.exists() or status.read_text() != "running\n":
        assert script.poll() is None
        time.sleep(0.1)
    script.terminate()
    assert "Starting from the weights of" in script.communicate(timeout=60)[0]
    assert "Resuming" in run(*recipe, "--stage=5", "--stop-stage=5", "--max-updates=3", cwd=tmp_path)
    for labels in ("labels", "labels-zipformer-fbank"):
        assert "normalize_features" in (tmp_path / "data" / labels / "info.json").read_text()


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT / "earful", tmp_path / "source/earful")
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("source/dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel, cwd=tmp_path)
    installed = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import earful; print(earful.__file__)", **installed)
    for command in ("prepare sample", "label --fit-duration 60", "pretrain --preset tiny --max-updates 2"):
        run(tmp_path / "site/bin/earful", *command.split(), **installed)
    assert (tmp_path / "exp/hubert/last.pt").exists()

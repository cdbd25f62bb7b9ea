"""A user's own components, in every command that opens their checkpoint."""

import re
import sys

import pytest
from kit import ROOT, metrics, stored

import earful
from earful.config import plugins
from earful.config.components import COMPONENTS
from earful.runtime.launch import RANK_SETUP

EXAMPLE = ROOT / "examples/loudness.py"
MODEL = """
from dataclasses import dataclass
import earful
from torch import nn

@dataclass(frozen=True)
class StackConfig(earful.Settings):
    stack_width: int = earful.setting(8, "its width", architecture=True)

@dataclass(frozen=True)
class WindowsConfig(earful.Settings):
    pass

class Stack(earful.Encoder):
    def __init__(self, config):
        super().__init__()
        self.input_dim = self.output_dim = width = config.stack_width
        self.layer_dims = (width, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in self.layer_dims)

    def each_layer(self, x, lengths, context):
        for layer in self.layers:
            yield (x := layer(x).tanh())

    def finish(self, outputs):
        return outputs[-1]

class Windows(earful.Frontend):
    output_dim = target_dim = 12

    def __init__(self, config, width):
        super().__init__()
        self.linear = nn.Linear(earful.FRAME_WINDOW, 12)

    @staticmethod
    def count_frames(samples):
        return (samples - earful.FRAME_WINDOW) // earful.FRAME_HOP + 1

    def forward(self, waveforms, lengths, context, time_mask=None):
        return earful.Frames(self.linear(waveforms.unfold(1, earful.FRAME_WINDOW, earful.FRAME_HOP)))

def register():
    earful.register_encoder("stack", Stack, StackConfig)
    earful.register_frontend("windows", Windows, WindowsConfig)
"""


@pytest.fixture(autouse=True)
def unload():
    """Call it to forget the plug-ins, as a new process would have."""
    own = {kind: dict(table) for kind, table in COMPONENTS.items()}

    def forget():
        for kind, table in COMPONENTS.items():
            table.clear()
            table.update(own[kind])
        plugins._registered.clear()
        RANK_SETUP.clear()
        sys.modules.pop("my_lab", None)

    yield forget
    forget()


def pretrain(cli, corpus, exp, *flags, fails=False):
    usual = ["--preset=tiny", "--manifest-dir", corpus / "manifests", "--exp-dir", exp, "--tensorboard=0"]
    return cli("pretrain", *usual, "--max-duration=6", "--precision=fp32", *flags, fails=fails)


def test_the_example_learns_and_its_checkpoint_names_it(cli, corpus, exp, tmp_path, unload):
    pretrain(cli, corpus, exp, "--plugin", EXAMPLE, "--objective=loudness", "--num-epochs=2")
    first, last = metrics(exp, "valid")
    assert last["loss"] < first["loss"] and stored(exp / "last.pt")["settings"]["plugin"] == ["loudness.py"]
    unload()
    cuts = ["--cuts", corpus / "manifests/audio_cuts_train.jsonl.gz"]
    for command in (
        ["probe", exp, *cuts],
        ["export", exp / "last.pt", tmp_path / "model.onnx"],
        ["finetune", "--pretrained-dir", exp / "last.pt", "--exp-dir", tmp_path / "ctc"],
        ["pretrain", "--init-from", exp / "last.pt", "--exp-dir", tmp_path / "more"],
    ):
        assert "--plugin loudness.py" in cli(*command, fails=True).err
    with pytest.raises(earful.UserError, match=r"loudness\.py"):
        earful.load(exp / "last.pt")
    assert "loudness" not in COMPONENTS["objective"]
    assert "--max-updates" not in cli("pretrain", "--config", exp / "config.toml", "--dry-run=1").err
    assert earful.load(exp / "last.pt")


@pytest.mark.parametrize("named", ["my_lab", "offered"])
def test_an_encoder_and_a_front_end_from_a_module_or_an_entry_point(
    cli, corpus, exp, tmp_path, monkeypatch, unload, named
):
    (package := tmp_path / "site/lab-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[earful.plugins]\noffered = my_lab:register")
    (tmp_path / "site/my_lab.py").write_text(MODEL + "register()" * (named == "my_lab"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    model = ["--encoder=stack", "--frontend=windows", "--stack-width=6", "--objective=wav2vec2"]
    pretrain(cli, corpus, exp, "--plugin", named, *model, "--max-updates=1")
    assert stored(exp / "last.pt")["model"]["backbone.encoder.layers.0.weight"].shape == (6, 6)
    unload()
    data = ["--manifest-dir", corpus / "transcribed", "--exp-dir", tmp_path / "ctc", "--tensorboard=0"]
    cli("finetune", "--plugin", named, "--pretrained-dir", exp / "last.pt", *data, "--max-updates=1")
    unload()
    decode = ["decode", "--exp-dir", tmp_path / "ctc", "--cuts", *corpus.glob("transcribed/*.gz")]
    assert f"--plugin {named}" in cli(*decode, fails=True).err
    assert "WER" in cli(*decode, "--plugin", named).out


@pytest.mark.parametrize(
    ("plugin", "named"), [("gone.py", "gone.py"), ("no.such", "no.such"), (EXAMPLE, "--objective loudness")]
)
def test_a_plugin_that_is_missing_or_unused_is_refused(train, plugin, named):
    assert named in train(plugin=plugin, fails=True).err


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('("loudness", Loud', '("hubert", Loud', "hubert"),
        ("loud_above: float", "seed: float", "--seed"),
        ("Loudness, LoudnessConfig)", "LoudnessConfig, Loudness)", "earful.Objective"),
    ],
)
def test_a_faulty_plugin_is_refused(train, tmp_path, old, new, named):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    assert named in train(plugin=tmp_path / "mine.py", fails=True).err


def test_the_manual_names_what_earful_exports():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("plugins.md", "python.md"))
    assert set(re.findall(r"(?<![\w/])earful\.(\w+)", manual)) - {"plugins"} == set(earful.__all__)
    assert all(getattr(earful, name) for name in earful.__all__)

"""Graphs for those of sherpa-onnx's offline model types that can compute exactly what a recogniser does."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.errors import UserError, some_of
from earful.interop.exportable import Exportable, Runner
from earful.interop.onnx_export import Input, open_session, run_padded, write_graph
from earful.interop.onnx_stream import write_stream
from earful.layers.padding import standardise_over_time
from earful.models.backbone import Frames, Frontend
from earful.models.kaldi_frontend import KaldiFrontendConfig
from earful.models.paired_frontend import PairedFrontend
from earful.progress import AFTER_TRAINING, ForwardContext
from earful.text.rule import BOUNDARY

logger = logging.getLogger(__name__)

_THEIR_EPS = 1e-5
_MEL_BINS, _MEL_RATE = 80, 100
# sherpa-onnx drops SIL, takes two other names for the blank, and reads only a leading mark as a space.
_MISREAD = re.compile(rf"SIL|<blk>|<eps>|<0x[0-9A-F]{{2}}>|.+[\s{BOUNDARY}].*", re.S)


def write_sherpa(model: Exportable, path: Path) -> Runner:
    vocabulary = model.vocabulary
    if vocabulary is None:
        raise UserError("sherpa-onnx runs only recognisers. For features, use --format onnx.")
    if misread := [token for token in vocabulary.tokens if _MISREAD.fullmatch(token)]:
        raise UserError(f"sherpa-onnx would misread the tokens {some_of(misread)}. Use --format onnx.")
    if model.chunks:
        return write_stream(model, path)
    if _takes_samples(model):
        inputs = {"waveforms": Input(torch.zeros(1, 3 * SAMPLE_RATE), {1: "samples"})}
        write_graph(_OnSamples(model).eval(), path, inputs, ["log_probs"], vocabulary)
        kind = "omnilingual_asr_ctc"
    else:
        inputs = {
            "input_features": Input(torch.zeros(3, 300, 2 * _MEL_BINS), {0: "batch", 1: "frames"}),
            "input_lengths": Input(torch.full((3,), 300), {0: "batch"}),
        }
        assert model.ctc
        metadata = {
            "model_type": "w2v-bert-ctc",
            "version": 2,
            "vocab_size": len(vocabulary.tokens),
            "subsampling_factor": _MEL_RATE // (model.backbone.frame_rate * model.ctc.upsampling),
        }
        outputs = ["log_probs", "log_probs_lengths"]
        write_graph(_OnFilterBanks(model).eval(), path, inputs, outputs, vocabulary, metadata)
        kind = "w2v_bert_ctc"
    logger.info("In sherpa-onnx, load it with OfflineRecognizer.from_%s.", kind)
    return open_sherpa(model, path)


def open_sherpa(model: Exportable, path: Path) -> Runner:
    """It prepares the graph's inputs as sherpa-onnx does."""
    session = open_session(path)

    def on_samples(row: Tensor) -> Tensor:
        normed = standardise_over_time(row[None, :, None], None, _THEIR_EPS)[..., 0]
        return torch.from_numpy(session.run(None, {"waveforms": normed.numpy()})[0][0])

    def filter_banks(row: Tensor) -> Tensor:
        return model.backbone.frontend(row[None], None, AFTER_TRAINING).features.view(-1, 2 * _MEL_BINS)

    if _takes_samples(model):
        return lambda rows: list(map(on_samples, rows))
    return lambda rows: run_padded(session, list(map(filter_banks, rows)))


def _takes_samples(model: Exportable) -> bool:
    """Or else filter banks. A model that fits neither type is refused."""
    settings = model.settings.backbone
    if settings.common.do_normalize:
        return True
    if isinstance(settings.frontend, KaldiFrontendConfig) and settings.frontend.num_mel_bins == _MEL_BINS:
        return False
    raise UserError(
        "sherpa-onnx would normalise the audio, unlike this model, and so give other words. It runs models "
        f"with --do-normalize 1, or with --frontend kaldi and {_MEL_BINS} bins. Use --format onnx."
    )


class _OnSamples(nn.Module):
    """It gets a clip that is already normalised, though with sherpa-onnx's epsilon in place of its own."""

    def __init__(self, model: Exportable) -> None:
        super().__init__()
        self.model = model.twin()
        self.model.backbone.config = replace(model.backbone.config, do_normalize=False)
        self.eps_ratio = model.backbone.config.normalize_eps / _THEIR_EPS

    def forward(self, waveforms: Tensor) -> Tensor:
        power = waveforms.square().mean(1, keepdim=True)  # v / (v + their epsilon), for a clip of variance v
        gain = (power + self.eps_ratio * (1 - power)).rsqrt()
        return self.model(waveforms * gain, None)[0]


class _OnFilterBanks(nn.Module):
    def __init__(self, model: Exportable) -> None:
        super().__init__()
        self.model = model.twin()
        at_full_rate = model.backbone.config.frame_rate == FRAME_RATE
        self.model.backbone.frontend = _Given() if at_full_rate else PairedFrontend(_Given())

    def forward(self, input_features: Tensor, input_lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(input_features, input_lengths)


class _Given(Frontend):
    """Its input is the Kaldi front end's output already."""

    output_dim = target_dim = 2 * _MEL_BINS

    def __init__(self) -> None:
        super().__init__()
        self.count_frames = lambda frames: frames

    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        return Frames(waveforms)

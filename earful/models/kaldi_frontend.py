"""w2v-BERT 2.0's input: Kaldi's filter banks, standardised over each clip and joined in pairs.

With --causal 1 they are not standardised, and are exactly those that sherpa-onnx computes for WeNet's models.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance.kaldi import get_mel_banks

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.layers.padding import centre_over_time
from earful.layers.precision import without_autocast
from earful.models.backbone import Frames, Frontend
from earful.models.chunks import CausalConfig
from earful.models.fbank_frontend import FFT_SIZE, MEL_HOP, MelConfig, band_powers, count_mel_frames
from earful.progress import ForwardContext

_FULL_SCALE = 2**15  # Kaldi reads 16-bit integers.
_PRE_EMPHASIS = 0.97
_POVEY_EXPONENT = 0.85
_LOWEST_FREQUENCY = 20
_HIGHEST_CAUSAL_FREQUENCY = 7600
_POWER_FLOOR = torch.finfo(torch.float32).eps
_VARIANCE_FLOOR = 1e-7
DELAY = (FRAME_WINDOW - MEL_HOP) // 2  # Samples. Without `snip_edges`, Kaldi's windows begin so much earlier.


@dataclass(frozen=True)
class KaldiFrontendConfig(MelConfig, CausalConfig):
    """Kaldi's filter banks"""


class KaldiFrontend(Frontend):
    """It has no weights. A mel frame without a partner is dropped, so a frame needs 560 samples."""

    window: Tensor
    bands: Tensor

    def __init__(self, config: KaldiFrontendConfig, encoder_dim: int) -> None:
        super().__init__()
        self.output_dim = self.target_dim = 2 * config.num_mel_bins
        self.count_frames = _count_frames
        self.causal = config.causal
        highest = _HIGHEST_CAUSAL_FREQUENCY if config.causal else SAMPLE_RATE / 2
        with torch.device("cpu"):  # Real even in a model on the meta device, as no checkpoint holds them.
            # The last three arguments ask for no warping.
            bands, _ = get_mel_banks(
                config.num_mel_bins, FFT_SIZE, SAMPLE_RATE, _LOWEST_FREQUENCY, highest, 0, 0, 1
            )
            window = torch.hann_window(FRAME_WINDOW, periodic=False) ** _POVEY_EXPONENT
        self.register_buffer("bands", F.pad(bands, (0, 1)).T.contiguous(), persistent=False)
        self.register_buffer("window", window, persistent=False)

    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        if self.causal:  # The backbone's LayerNorm takes the level out of each frame.
            mel = self.causal_mel(waveforms)
        else:
            mel = _standardise(
                self.log_mel(waveforms), None if lengths is None else count_mel_frames(lengths)
            )
        return Frames(torch.cat([mel[:, :-1:2], mel[:, 1::2]], dim=2).to(waveforms.dtype))

    def causal_mel(self, waveforms: Tensor) -> Tensor:
        """Kaldi mirrors the start of a clip for its first window."""
        return self.log_mel(torch.cat([waveforms[:, :DELAY].flip(1), waveforms[:, :-DELAY]], dim=1))

    def log_mel(self, waveforms: Tensor) -> Tensor:
        """(batch, samples) -> (batch, 100 Hz frames, bins), in float32"""
        with without_autocast(waveforms.device):
            frames = (_FULL_SCALE * waveforms.float()).unfold(1, FRAME_WINDOW, MEL_HOP)
            frames = frames - frames.mean(-1, keepdim=True)
            frames = frames - _PRE_EMPHASIS * F.pad(frames[..., :-1], (1, 0))  # The window begins with 0.
            return band_powers(frames, self.window, self.bands).clamp(min=_POWER_FLOOR).log()


def _standardise(mel: Tensor, lengths: Tensor | None) -> Tensor:
    """With the unbiased variance."""
    centred, count = centre_over_time(mel, lengths)
    degrees = (count - 1).clamp(min=1) if isinstance(count, Tensor) else count - 1
    return centred * (centred.square().sum(1, keepdim=True) / degrees + _VARIANCE_FLOOR).rsqrt()


def _count_frames(samples: Any) -> Any:
    return count_mel_frames(samples) // 2

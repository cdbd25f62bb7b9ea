"""Log-mel features and the Zipformer's Conv2dSubsampling, on the frames of the waveform convolutions."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from earful.batch import FRAME_HOP, FRAME_WINDOW, SAMPLE_RATE
from earful.errors import UserError
from earful.layers.gradients import scale_grad
from earful.layers.graph import one_graph
from earful.layers.padding import extend_with_edges, padding_mask, standardise_over_time
from earful.layers.precision import without_autocast
from earful.models.backbone import Frames, Frontend
from earful.models.zipformer.regularisers import Balancer, Whiten
from earful.models.zipformer.scaling import (
    BiasNorm,
    add_branch,
    amplify,
    dropout_over_time,
    scaled_linear,
    swoosh_l,
    swoosh_r,
)
from earful.models.zipformer.schedules import PassState, RegulariserConfig, Schedules
from earful.progress import ForwardContext
from earful.settings import Settings, setting

MEL_HOP = FRAME_HOP // 2  # So mel frame 2t has exactly the window of frame t.
FFT_SIZE = 512
_POWER_FLOOR = 1e-7  # About the noise of 16-bit audio.
_TYPICAL_LOG_POWER, _TYPICAL_SPREAD = -5.0, 4.0
_CONTEXT = 4  # Mel frames that the three convolutions use up on each side.


@dataclass(frozen=True)
class MelConfig(Settings):
    num_mel_bins: int = setting(80, "mel bands", at_least=7, at_most=112, architecture=True)


@dataclass(frozen=True)
class FbankFrontendConfig(MelConfig, RegulariserConfig):
    """Filter banks"""

    fbank_channels: tuple[int, ...] = setting(
        (8, 32, 128), "channels of the three subsampling convolutions", at_least=1, architecture=True
    )
    fbank_dropout: float = setting(0.1, "dropout on the output, shared over time", at_least=0, below=1)

    def check(self) -> None:
        if len(self.fbank_channels) != 3:
            raise UserError("--fbank-channels takes three numbers, as in 8,32,128.")


def band_powers(frames: Tensor, window: Tensor, bands: Tensor) -> Tensor:
    """(batch, frames, samples) -> (batch, frames, bands), in float32"""
    spectrum = torch.fft.rfft(frames * window.float(), FFT_SIZE)
    return (spectrum.real.square() + spectrum.imag.square()) @ bands.float()


def count_mel_frames(samples: Any) -> Any:
    return (samples - FRAME_WINDOW) // MEL_HOP + 1


class LogMel(nn.Module):
    window: Tensor
    bands: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        with torch.device("cpu"):  # Real even in a model on the meta device, as no checkpoint holds them.
            bands = melscale_fbanks(FFT_SIZE // 2 + 1, 20, SAMPLE_RATE / 2 - 400, bins, SAMPLE_RATE)
            self.register_buffer("bands", bands, persistent=False)
            self.register_buffer("window", torch.hann_window(FRAME_WINDOW, periodic=False), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        """(batch, samples) -> (batch, 100 Hz frames, bins), with speech near zero mean and unit spread."""
        with without_autocast(waveforms.device):
            frames = waveforms.float().unfold(1, FRAME_WINDOW, MEL_HOP)
            power = band_powers(frames - frames.mean(-1, keepdim=True), self.window, self.bands)
        return (((power + _POWER_FLOOR).log() - _TYPICAL_LOG_POWER) / _TYPICAL_SPREAD).to(waveforms.dtype)


class ImageConv(nn.Conv2d):
    """For (batch, time, frequency, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ConvNeXt(nn.Module):
    def __init__(self, channels: int, schedules: Schedules) -> None:
        super().__init__()
        self.depthwise_conv = ImageConv(channels, channels, 7, padding=3, groups=channels)
        self.expand = nn.Linear(channels, 3 * channels)
        self.contract = scaled_linear(3 * channels, channels, 0.01)
        self.balance_hidden = Balancer(schedules, (0.3, 1), (0.75, 5))
        self.skip = schedules.skip({0: 0.2, 20_000: 0.015})
        self.balance = Balancer(schedules, (0.4, 0.6), (1, 6))
        self.whiten = Whiten(schedules, 5)
        if not schedules.regularises:
            amplify({self.depthwise_conv: 4, self.expand: 4, self.contract: 50})

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        branch = self.contract(swoosh_l(self.balance_hidden(self.expand(self.depthwise_conv(x)), state)))
        return self.whiten(self.balance(add_branch(x, branch, state.kept_rows(self.skip, x)), state), state)


class FbankFrontend(Frontend):
    """A frame here sees five more on each side, which would give masked frames away twice over.

    So the mask is applied to the mel frames, before any convolution. And wav2vec 2.0's targets are the
    mel frames themselves: convolved ones could be made to encode their visible neighbours.
    """

    reads_mask = True

    def __init__(self, config: FbankFrontendConfig, encoder_dim: int) -> None:
        super().__init__()
        self.config = config
        self.output_dim = encoder_dim
        self.target_dim = config.num_mel_bins
        self.count_frames = _count_frames
        self.schedules = schedules = Schedules(config)
        first, second, third = config.fbank_channels
        self.log_mel = LogMel(config.num_mel_bins)
        self.convs = nn.ModuleList(
            [
                ImageConv(1, first, 3, padding=(0, 1)),
                ImageConv(first, second, 3, stride=2),
                ImageConv(second, third, 3, stride=(1, 2)),
            ]
        )
        self.balancers = nn.ModuleList(Balancer(schedules, (0.05, 0.95), (0.2, most)) for most in (1, 4, 4))
        self.convnext = ConvNeXt(third, schedules)
        self.out = nn.Linear(third * (((config.num_mel_bins - 1) // 2 - 1) // 2), encoder_dim)
        self.whiten = Whiten(schedules, {0: 4, 20_000: 8}, strength=0.02)
        self.norm = BiasNorm(encoder_dim, schedules)
        if not config.regularisers:
            amplify(dict(zip([*self.convs, self.out], (2, 6, 6, 3), strict=True)))

    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        mel = self.log_mel(waveforms)  # The compiler has no kernels for an FFT's complex numbers.
        targets = None
        if time_mask is not None:
            targets = standardise_over_time(mel[:, ::2], None if lengths is None else _count_frames(lengths))
            mel = mel.masked_fill(_overlapping_mel_frames(time_mask)[:, : mel.size(1), None], 0)
        x = self._subsample(mel, lengths, self.schedules.draw(mel, self.training, context))
        return Frames(dropout_over_time(x, self.config.fbank_dropout, self.training), targets)

    @one_graph()
    def _subsample(self, mel: Tensor, lengths: Tensor | None, state: PassState) -> Tensor:
        mel_lengths = None if lengths is None else count_mel_frames(lengths)
        x = extend_with_edges(mel, mel_lengths, _CONTEXT, _CONTEXT)[..., None]
        for number, (conv, balance) in enumerate(zip(self.convs, self.balancers, strict=True)):
            scaled = number == 0 and self.config.regularisers
            x = swoosh_r(balance(scale_grad(conv(x), 0.2 if scaled else 1), state))
        frame_lengths = None if lengths is None else _count_frames(lengths)
        padding = padding_mask(frame_lengths, x.size(1))
        if padding is not None:
            x = x.masked_fill(padding[..., None, None], 0)
        # Flattened frequency first, which needs no copy; icefall puts the channel first.
        return self.norm(self.whiten(self.out(self.convnext(x, state).flatten(2)), state), state)


def _count_frames(samples: Any) -> Any:
    return (samples - FRAME_WINDOW) // FRAME_HOP + 1


def _overlapping_mel_frames(time_mask: Tensor) -> Tensor:
    """An odd mel frame straddles two frames, and is hidden if either is."""
    straddling = time_mask | F.pad(time_mask[:, 1:], (0, 1))
    return torch.stack([time_mask, straddling], dim=-1).flatten(1)

"""A model inside someone else's program. docs/python.md describes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.audio.arrays import clip_of_array
from earful.audio.inspection import clips_of
from earful.audio.reading import Clip
from earful.config.model import BackboneSettings, load_backbone
from earful.data.label_folder import INFO
from earful.decoding.stream import WordStream
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import Transcription, as_text
from earful.errors import UserError, suggestion
from earful.experiment.checkpoint import Checkpoint
from earful.inference import InferenceConfig
from earful.interop.sources import announce_exceptions, open_model
from earful.io.identity import stamp
from earful.labeling.units import Clusters
from earful.layers.padding import padding_mask, zero_padding
from earful.models.backbone import Embedded, trim
from earful.models.conv_frontend import ConvFrontendConfig
from earful.models.layer_stack import LayerStackConfig
from earful.models.zipformer.schedules import RegulariserConfig
from earful.objectives.masking import MaskConfig, padded_span_mask, span_frames
from earful.progress import AFTER_TRAINING
from earful.settings import Settings, Values

Lengths = Tensor | Sequence[int] | None
File = str | PathLike[str]
Audio = File | np.ndarray | Tensor
Recordings = list[Any] | tuple[Audio, ...]
Built = TypeVar("Built")


class SpeechModel(nn.Module):
    """A front end and an encoder. Make one with `earful.load`.

    `waveforms` is raw 16 kHz audio, (batch, samples), and `lengths` counts each row's samples. Features
    are (batch, frames, width), zero where padded, and come with each row's frame count. The output has
    `frame_rate` frames a second, and so have the layers, unless an output adapter halves their rate.

    A recogniser's heads serve only `transcribe` and `stream`, and are not among the module's parameters.
    """

    def __init__(self, source: Path, layerdrop: float, mask_prob: float, mask_length: int) -> None:
        super().__init__()
        self._masks = MaskConfig(mask_prob, mask_length)
        checkpoint = open_model(source)
        announce_exceptions(checkpoint)
        stored = BackboneSettings.of(checkpoint)
        if layerdrop and not isinstance(stored.encoder, LayerStackConfig):
            raise UserError(f"layerdrop needs a Transformer or a Conformer, unlike {source}. Leave it out.")
        parts = (_without_regularisers(part, layerdrop) for part in (stored.frontend, stored.encoder))
        plain = BackboneSettings(replace(stored.common, feature_grad_mult=1.0), *parts)
        self.backbone = load_backbone(checkpoint, plain)
        self.backbone.mask_vector.requires_grad_(mask_prob > 0)  # DDP rejects an unused parameter.
        self.num_layers: int = self.backbone.encoder.num_layers
        self.output_dim: int = self.backbone.output_dim
        self.frame_rate: int = self.backbone.frame_rate
        self._source = source
        heads = {name: w for name, w in checkpoint["model"].items() if not name.startswith("backbone.")}
        self._stored = Checkpoint(settings=checkpoint["settings"], data=checkpoint["data"], model=heads)
        self._built: dict[str, tuple[object, Any]] = {}

    def forward(
        self, waveforms: Tensor, lengths: Lengths = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        if layer is not None and layer not in range(1, self.num_layers + 1):
            raise UserError(f"layer must be from 1 to {self.num_layers}, or None; it is {layer}.")
        embedded, x = self._embed(waveforms, lengths)
        encoded = self.backbone.encoder(x, embedded.lengths, AFTER_TRAINING, layer)
        if layer:
            return trim(encoded, embedded.lengths)
        return trim(*self.backbone.finish(encoded, embedded.lengths))

    def extract_features(
        self, waveforms: Tensor, lengths: Lengths = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output of `layer`, counted from 1. `None` is the model's output."""
        return self(waveforms, lengths, layer)

    def extract_layers(self, waveforms: Tensor, lengths: Lengths = None) -> tuple[list[Tensor], Tensor]:
        """The outputs of all `num_layers` layers."""
        embedded, x = self._embed(waveforms, lengths)
        outputs = self.backbone.encoder.each_layer(x, embedded.lengths, AFTER_TRAINING)
        trimmed = [trim(output, embedded.lengths) for output in outputs]
        return [features for features, _ in trimmed], trimmed[0][1]

    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = None, **flags: Any) -> Transcription: ...
    @overload
    def transcribe(
        self, audio: Recordings, sample_rate: int | None = None, **flags: Any
    ) -> list[Transcription]: ...
    def transcribe(
        self,
        audio: Audio | Recordings,
        sample_rate: int | None = None,
        *,
        lm: File | None = None,
        keep_non_speech: bool = False,
        **flags: Any,
    ) -> Transcription | list[Transcription]:
        """The words in a file or an array of any length, or in each of a list.

        The keywords are the flags of `earful transcribe` for the search and for running the model.
        """
        transcriber = self._transcriber(flags | {"lm": lm and fspath(lm)})

        def run(clips: list[Clip]) -> Iterator[Transcription]:
            found = transcriber.words(clips, keep_non_speech)
            return (Transcription(as_text(words), words) for words in found)

        return self._for_each(audio, sample_rate, run)

    def stream(self, **flags: Any) -> WordStream:
        """For live audio and a causal recogniser. The keywords are flags of `earful transcribe`."""
        if self.training:
            raise UserError("A stream needs the model in evaluation mode. Call model.eval() first.")
        return self._transcriber(flags).stream()

    @overload
    def units(
        self, audio: Audio, sample_rate: int | None = None, *, labels: File, **flags: Any
    ) -> Tensor: ...
    @overload
    def units(
        self, audio: Recordings, sample_rate: int | None = None, *, labels: File, **flags: Any
    ) -> list[Tensor]: ...
    def units(
        self, audio: Audio | Recordings, sample_rate: int | None = None, *, labels: File, **flags: Any
    ) -> Tensor | list[Tensor]:
        """Each frame's nearest cluster, of those that `earful label` fitted on this model into `labels`."""
        inference = InferenceConfig.from_flags(_parsed(flags, InferenceConfig))
        folder = Path(labels)
        clusters = Clusters(folder)
        if clusters.are_of_mfcc:
            raise UserError(
                f"{folder} has clusters of MFCC, not of this model. Make those with `earful label "
                "--checkpoint`, or use `earful extract`, which takes either."
            )
        features = self._reused(
            "features",
            (inference, folder, stamp(folder / INFO)),
            lambda: clusters.model_features(self.backbone, self._source, inference, self._device),
        )

        def run(clips: list[Clip]) -> Iterator[Tensor]:
            return (torch.from_numpy(ids.astype(np.int64)) for ids in clusters.units(features, clips))

        return self._for_each(audio, sample_rate, run)

    def freeze_frontend(self) -> Self:
        self.backbone.frontend.requires_grad_(False)
        return self

    def freeze(self) -> Self:
        return self.requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_built": {}}  # A language model can be neither copied nor pickled.

    @property
    def _device(self) -> torch.device:
        return self.backbone.mask_vector.device

    def _checkpoint(self) -> Checkpoint:
        """With the weights as they are now."""
        return self._stored | {"model": self._stored["model"] | self.backbone.state_dict(prefix="backbone.")}

    def _transcriber(self, flags: Values) -> Transcriber:
        given = _parsed(flags, SearchConfig, InferenceConfig)
        search = SearchConfig.from_flags(given)
        inference = InferenceConfig.from_flags(given)
        return self._reused(
            "transcriber",
            (search, inference, search.lm and stamp(search.lm)),
            lambda: Transcriber(self._checkpoint(), self._source, search, inference, self.backbone),
        )

    def _reused(self, name: str, inputs: object, build: Callable[[], Built]) -> Built:
        """Reading a language model or hashing the weights can take far longer than a short clip does."""
        inputs = inputs, self._device
        if name not in self._built or self._built[name][0] != inputs:
            self._built[name] = inputs, build()
        return self._built[name][1]

    def _for_each(
        self, audio: Audio | Recordings, sample_rate: int | None, run: Callable[[list[Clip]], Iterator[Built]]
    ) -> Built | list[Built]:
        named: dict[str, object] = {"audio": audio}
        if isinstance(audio, list | tuple):
            named = {f"audio[{number}]": each for number, each in enumerate(audio)}
        with _clips(named, sample_rate) as clips, _evaluating(self.backbone):
            order = sorted(range(len(clips)), key=lambda n: -clips[n].samples)  # Like lengths share a batch.
            results = dict(zip(order, run([clips[n] for n in order]), strict=True))
        return [results[n] for n in range(len(clips))] if isinstance(audio, list | tuple) else results[0]

    def _embed(self, waveforms: Tensor, lengths: Lengths) -> tuple[Embedded, Tensor]:
        backbone = self.backbone
        count_frames = backbone.frontend.count_frames
        if not isinstance(waveforms, Tensor) or waveforms.dim() != 2 or not waveforms.is_floating_point():
            raise UserError("waveforms must be a floating-point tensor of shape (batch, samples).")
        rows, samples = waveforms.shape
        if count_frames(samples) < 1:
            raise UserError(f"waveforms has {samples} samples per row, too few for one frame.")
        waveforms = waveforms.to(backbone.mask_vector.dtype)
        if lengths is not None:
            lengths = torch.as_tensor(lengths, device=waveforms.device)
            if (
                lengths.shape != (rows,)
                or lengths.is_floating_point()
                or lengths.ne(lengths.clamp(0, samples)).any()
            ):
                raise UserError(
                    f"lengths must hold {rows} whole numbers of samples, each from 0 to {samples}."
                )
            waveforms = zero_padding(waveforms[..., None], padding_mask(lengths, samples))[..., 0]
        mask = None
        if self.training and self._masks.mask_prob:
            row_samples = [samples] * rows if lengths is None else lengths.tolist()
            frames = [max(0, count_frames(count)) for count in row_samples]
            rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
            span = span_frames(self._masks.mask_length, backbone.frontend.stride, rng)
            mask = padded_span_mask(frames, count_frames(samples), self._masks.mask_prob, span, rng)
            mask = mask.to(waveforms.device)
        embedded = backbone.embed(waveforms, AFTER_TRAINING, lengths, mask)
        return embedded, backbone.encoder_input(embedded, mask)


def _parsed(keywords: Values, *sections: type[Settings]) -> Values:
    """As the command line would read them. Those that are `None` are left out."""
    if "device" in keywords:
        raise UserError('The model runs on the device where it is. Move it with model.to("cuda").')
    owners = {name: section for section in sections for name in section.rules()}
    given = {}
    for name, value in keywords.items():
        if name not in owners:
            raise UserError(f"There is no keyword {name}.{suggestion(name, owners)}")
        try:
            if value is not None:
                given[name] = owners[name].parse(name, value)
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from None
    return given


@contextmanager
def _clips(named: dict[str, object], sample_rate: int | None) -> Iterator[list[Clip]]:
    paths = {}
    clips = {}
    for name, audio in named.items():
        if isinstance(audio, str | PathLike):
            paths[name] = fspath(audio)
        elif isinstance(audio, np.ndarray | Tensor):
            clips[name] = clip_of_array(audio, sample_rate, name)
        else:
            raise UserError(f"{name} must be a path, a numpy array or a tensor, not {type(audio).__name__}.")
    if sample_rate is not None and paths and not clips:
        raise UserError("sample_rate is for arrays, since a file states its own. Leave it out.")
    with clips_of(list(paths.values())) as files:
        clips |= dict(zip(paths, files, strict=True))
        yield [clips[name] for name in named]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _without_regularisers(part: Settings, layerdrop: float) -> Settings:
    """Whatever pretraining used, another program expects plain gradients and every layer."""
    if isinstance(part, ConvFrontendConfig):
        return replace(part, conv_grad_scale=1.0, conv_abs_limit=0.0)
    if isinstance(part, LayerStackConfig):  # A causal one keeps its chunks, or it would unlearn to stream.
        return replace(part, encoder_layerdrop=layerdrop)
    return replace(part, regularisers=False) if isinstance(part, RegulariserConfig) else part


class WeightedSum(nn.Module):
    """A learned blend of all of a model's layers, each standardised so that none prevails by its size."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__()
        self.model = model
        if model.backbone.adapter:
            model.backbone.adapter.requires_grad_(False)  # DDP rejects an unused parameter.
        self.output_dim = model.backbone.encoder.output_dim
        self.logits = nn.Parameter(model.backbone.mask_vector.new_zeros(model.num_layers))

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(0)

    def forward(self, waveforms: Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        layers, frames = self.model.extract_layers(waveforms, lengths)
        layers[-1] = self.model.backbone.encoder.finish(layers)  # So that no parameter is left unused.
        # As between a Zipformer's stacks, a narrower layer is filled up with zeros.
        blend = sum(
            weight * F.pad(F.layer_norm(layer, layer.shape[-1:]), (0, self.output_dim - layer.size(-1)))
            for weight, layer in zip(self.weights, layers, strict=True)
        )
        assert isinstance(blend, Tensor)
        return zero_padding(blend, padding_mask(frames, blend.size(1))), frames

"""Fine-tuning for speech recognition, with a CTC head, a transducer head, or both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Needs, Statistics, Targets, Transcript
from earful.errors import UserError
from earful.layers.dropout import dropout
from earful.models.backbone import Backbone
from earful.models.layer_stack import LayerStack
from earful.objective import Objective
from earful.objectives.masking import MaskConfig, padded_span_mask, span_frames
from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import tokens_of
from earful.objectives.recognition.transducer import TransducerHead
from earful.progress import ForwardContext, Progress
from earful.settings import probability, setting
from earful.text.edits import count_errors
from earful.text.vocabulary import BLANK, Vocabulary

_EXAMPLES = 3
_FOR_TRANSDUCER = ("--use-transducer 1", lambda settings: settings.use_transducer)


@dataclass(frozen=True)
class RecogniserConfig(MaskConfig):
    """Recognition"""

    use_ctc: bool = setting(True, "a CTC head; off if only --use-transducer 1 is given", architecture=True)
    use_transducer: bool = setting(
        False, "a transducer head; on if only --use-ctc 0 is given", architecture=True
    )
    ctc_loss_scale: float = setting(
        0.2,
        "weight of the CTC loss beside the transducer's",
        above=0,
        needs=(
            "--use-ctc 1 and --use-transducer 1",
            lambda settings: settings.use_ctc and settings.use_transducer,
        ),
    )
    joiner_dim: int = setting(
        512, "width of the joiner", at_least=1, architecture=True, needs=_FOR_TRANSDUCER
    )
    context_size: int = setting(
        2, "tokens that the decoder sees", at_least=1, architecture=True, needs=_FOR_TRANSDUCER
    )
    final_dropout: float = probability(0.0, "dropout on the encoder's output")

    def check(self) -> None:
        if not self.use_ctc and not self.use_transducer:
            raise UserError("--use-ctc and --use-transducer are both 0. Turn one of them on.")


class Recogniser(Objective):
    needs = Needs(transcripts=True)

    def __init__(self, config: RecogniserConfig, backbone: Backbone, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.vocabulary = vocabulary
        width = backbone.output_dim
        size = len(vocabulary.tokens)
        self.transducer = (
            TransducerHead(width, size, config.joiner_dim, config.context_size)
            if config.use_transducer
            else None
        )
        self.ctc = CtcHead(width, size, backbone.frontend.stride) if config.use_ctc else None
        if not config.mask_prob:
            backbone.mask_vector.requires_grad_(False)
        self._examples: list[str] = []

    @property
    def heads(self) -> dict[str, CtcHead | TransducerHead]:
        """The first one decodes, unless another is asked for."""
        return {name: head for name, head in (("transducer", self.transducer), ("ctc", self.ctc)) if head}

    def fitting_heads(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those heads' weights that fit, from a recogniser whose tokens are the first of ours.

        A new token's row is the mean of the old ones, so that it wins no frame before it is trained.
        """
        taken: dict[str, Tensor] = {}
        for prefix, head in self.heads.items():
            own = head.state_dict(prefix=f"{prefix}.")
            grown = {name: weights[name].float() for name in own if name in weights}
            for name, old in grown.items():
                if name.split(".")[1] in ("output", "embedding"):
                    new = old.mean(0, keepdim=True).repeat_interleave(len(own[name]) - len(old), 0)
                    grown[name] = torch.cat([old, new])
            if {name: w.shape for name, w in grown.items()} == {name: w.shape for name, w in own.items()}:
                taken |= grown
        return taken

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        config = self.config
        transcripts = examples.transcripts
        count_frames = self.backbone.frontend.count_frames
        channels = self.backbone.encoder.input_dim
        tokens = [torch.tensor(transcript.tokens) for transcript in transcripts]
        drawn = {
            "lengths": torch.tensor([transcript.samples for transcript in transcripts]),
            "tokens": nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=BLANK),
        }
        if config.mask_prob:
            frames = [count_frames(transcript.samples) for transcript in transcripts]
            span = span_frames(config.mask_length, self.backbone.frontend.stride, rng)
            drawn["time_mask"] = padded_span_mask(
                frames, count_frames(examples.samples), config.mask_prob, span, rng
            )
        if config.mask_channel_prob:
            drawn["channel_mask"] = padded_span_mask(
                [channels] * examples.rows,
                channels,
                config.mask_channel_prob,
                config.mask_channel_length,
                rng,
            )
        return Targets(drawn, sum(map(len, tokens)), tuple(transcripts))

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        drawn, transcripts = batch.targets.tensors, batch.targets.transcripts
        hidden, lengths = self._encode(batch.waveforms, drawn, context)
        hidden = dropout(hidden, self.config.final_dropout, self.training)
        hidden, _ = self.backbone.finish(hidden, lengths)

        frames = [self.backbone.count_frames(transcript.samples) for transcript in transcripts]
        token_counts = [len(transcript.tokens) for transcript in transcripts]
        losses = {
            name: head.loss(hidden, drawn["tokens"], frames, token_counts)
            for name, head in self.heads.items()
        }
        total, *auxiliary = losses.values()
        statistics: Statistics = {
            f"loss_{name}": (loss, batch.targets.count) for name, loss in losses.items()
        }
        if not self.training:
            statistics |= self._score(
                [row[:length] for row, length in zip(hidden, frames, strict=True)], transcripts
            )
        return Loss(total + self.config.ctc_loss_scale * sum(auxiliary), statistics)

    def _encode(
        self, waveforms: Tensor, drawn: Mapping[str, Tensor], context: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        """The encoder's output, and its frame counts."""
        backbone = self.backbone
        encoder = backbone.encoder
        time_mask = drawn.get("time_mask") if self.training else None
        channel_mask = drawn.get("channel_mask") if self.training else None
        if not (isinstance(encoder, LayerStack) and encoder.frozen_layers):
            embedded = backbone.embed(waveforms, context, drawn["lengths"], time_mask)
            return backbone.encode(embedded, context, time_mask, channel_mask), embedded.lengths

        # The masks come above the frozen layers, so that those give the same output in each epoch.
        x = drawn.get("frozen_output")
        x = self.frozen_output(waveforms, drawn["lengths"]) if x is None else x.float()
        lengths = backbone.frontend.count_frames(drawn["lengths"])
        mean = x.sum(1, keepdim=True) / lengths[:, None, None]  # The padding is zero.
        if time_mask is not None:
            x = torch.where(time_mask[:, : x.size(1), None], mean, x)
        if channel_mask is not None:
            x = torch.where(channel_mask[:, None, :], mean, x)
        return encoder.above_frozen(x, lengths, context), lengths

    def frozen_output(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """That of the highest frozen layer, without masks or dropout."""
        backbone = self.backbone
        assert isinstance(backbone.encoder, LayerStack)
        training = backbone.training
        try:
            return backbone.eval().extract_features(waveforms, lengths, backbone.encoder.frozen_layers)[0]
        finally:
            backbone.train(training)

    def _score(self, rows: list[Tensor], transcripts: Sequence[Transcript]) -> Statistics:
        head = next(iter(self.heads.values()))
        searched = head.greedy_search(rows)
        pairs = []
        emitting = 0  # Frames that are not blank.
        for transcript, emissions in zip(transcripts, searched, strict=True):
            hypothesis = self.vocabulary.rule(self.vocabulary.decode(tokens_of(emissions)))
            pairs.append((transcript.text, hypothesis))
            emitting += sum({emission.frame: emission.frames for emission in emissions}.values())
        for reference, hypothesis in pairs[: _EXAMPLES - len(self._examples)]:
            self._examples.append(f"ref: {reference} | hyp: {hypothesis[: 2 * len(reference)]}")
        counts = count_errors(pairs)
        frames = head.upsampling * sum(map(len, rows))
        return {
            "wer": (torch.tensor(counts["errors"]), counts["words"]),
            "cer": (torch.tensor(counts["character_errors"]), counts["characters"]),
            "blank_share": (torch.tensor(frames - emitting), frames),
        }

    def take_examples(self) -> list[str]:
        examples = self._examples
        self._examples = []
        return examples

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        # Training cannot afford to decode, so accuracy is a token's probability, as a geometric mean.
        return super().metrics(means, progress) | {
            "accuracy": math.exp(-means[f"loss_{next(iter(self.heads))}"])
        }

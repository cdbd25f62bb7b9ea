"""What every export computes."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from earful.config.model import ModelSettings, load_backbone, load_recogniser
from earful.experiment.checkpoint import Checkpoint
from earful.models.chunks import Chunks
from earful.models.streaming import FeatureStream, whole_chunks
from earful.text.vocabulary import BLANK

Runner = Callable[[list[Tensor]], list[Tensor]]  # Each row's audio -> its (frames, outputs).


class Exportable(nn.Module):
    """(waveforms, lengths) -> (a CTC head's log probabilities, or else features; frames per row)"""

    chunks: Chunks | None = None  # For an export that streams.

    def __init__(
        self, checkpoint: Checkpoint, source: Path, backbone_only: bool, silent_as_blank: bool = False
    ) -> None:
        """`silent_as_blank` is for a runtime that would print tokens such as <unk>, which write nothing."""
        super().__init__()
        self.checkpoint = checkpoint
        self.source = source
        self.backbone_only = backbone_only
        self.silent_as_blank = silent_as_blank
        self.settings = ModelSettings.of(checkpoint)
        self.ctc = None
        self.vocabulary = None
        if self.settings.choices.finetunes and not backbone_only:
            recogniser = load_recogniser(checkpoint, source)
            self.backbone = recogniser.backbone
            self.ctc = recogniser.ctc
            self.vocabulary = recogniser.vocabulary
        else:
            self.backbone = load_backbone(checkpoint)

    def twin(self) -> Self:
        """It shares the weights, and its modules may be replaced."""
        return type(self)(self.checkpoint, self.source, self.backbone_only, self.silent_as_blank)

    def forward(self, waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        features, frames = self.backbone.extract_features(waveforms, lengths)
        return self.head(features), self.ctc.upsampling * frames if self.ctc else frames

    def head(self, features: Tensor) -> Tensor:
        if not self.ctc:
            return features
        scores = self.ctc(features)
        return self._muted(scores) if self.silent_as_blank else scores

    @torch.no_grad()
    def run(self, rows: list[Tensor]) -> list[Tensor]:
        """As a `Runner`, with each row alone."""
        if chunks := self.chunks:
            streamed = (FeatureStream(self.backbone, chunks).feed(whole_chunks(row, chunks)) for row in rows)
            return list(map(self.head, streamed))
        return [self(row[None], torch.tensor([len(row)]))[0][0] for row in rows]

    def _muted(self, scores: Tensor) -> Tensor:
        """Where a silent token would win a frame, the blank does."""
        assert self.vocabulary
        silent = torch.tensor([not spelling for spelling in self.vocabulary.spellings])
        lowest = scores.amin(-1, keepdim=True)
        blank = scores.where(silent, lowest).amax(-1, keepdim=True)
        return blank.where(torch.arange(len(silent)) == BLANK, lowest.where(silent, scores))

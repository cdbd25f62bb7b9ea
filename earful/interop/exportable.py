"""What every export computes."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from earful.config.model import ModelSettings, load_backbone, load_recogniser
from earful.experiment.checkpoint import Checkpoint

Runner = Callable[[list[Tensor]], list[Tensor]]  # Each row's audio -> its (frames, outputs).


class Exportable(nn.Module):
    """(waveforms, lengths) -> (a CTC head's log probabilities, or else features; frames per row)"""

    def __init__(self, checkpoint: Checkpoint, source: Path, backbone_only: bool) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.backbone_only = backbone_only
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

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        features, frames = self.backbone.extract_features(waveforms, lengths)
        return (self.ctc(features), self.ctc.upsampling * frames) if self.ctc else (features, frames)

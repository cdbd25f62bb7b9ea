"""A model converted from fairseq may have <s> as its blank, although its settings name <pad>."""

import torch

from earful.batch import SAMPLE_RATE
from earful.config.model import load_recogniser
from earful.experiment.checkpoint import Checkpoint
from earful.text.vocabulary import BLANK


def correct_blank(checkpoint: Checkpoint) -> None:
    """Without speech a CTC model emits its blank, so listening to faint noise shows which token that is."""
    tokens = checkpoint["data"].get("vocabulary", {}).get("tokens", [])
    if "<s>" not in tokens or "ctc.output.bias" not in checkpoint["model"]:
        return
    recogniser, other = load_recogniser(checkpoint, checkpoint["imported"]["source"]), tokens.index("<s>")
    noise = 0.01 * torch.randn(
        1, SAMPLE_RATE // 2, generator=torch.Generator("cpu").manual_seed(0), device="cpu"
    )
    with torch.no_grad():
        assert recogniser.ctc
        path = recogniser.ctc(recogniser.backbone.extract_features(noise)[0]).argmax(-1)
    if (path == other).float().mean() > 0.5 and not (path == BLANK).any():
        order = list(range(len(tokens)))
        order[BLANK], order[other] = other, BLANK
        for name in ("ctc.output.weight", "ctc.output.bias"):
            checkpoint["model"][name] = checkpoint["model"][name][order]
        checkpoint["imported"]["notes"].append(
            "Its blank is really <s>, not the token that its settings name."
        )

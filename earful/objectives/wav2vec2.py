"""wav2vec 2.0 (Baevski et al., 2020): tell a masked frame's quantised features from distractors."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Targets
from earful.errors import UserError
from earful.layers.dropout import dropout
from earful.layers.graph import Number, one_graph
from earful.layers.padding import gather_frames
from earful.layers.precision import without_autocast
from earful.models.backbone import Backbone
from earful.objectives.masked_prediction import (
    MaskedPrediction,
    MaskedPredictionConfig,
    histogram,
    perplexity,
)
from earful.progress import ForwardContext, Progress
from earful.settings import probability, setting


@dataclass(frozen=True)
class Quantised:
    vectors: Tensor  # (rows, frames, width)
    codes: Tensor  # (rows, frames, groups): the chosen entries, noise included.
    logits: Tensor  # (rows, frames, groups, entries), without noise.


def gumbel_noise(like: Tensor) -> Tensor:
    uniform = torch.rand_like(like).clamp_(min=torch.finfo(like.dtype).tiny)
    return -(-uniform.log()).log()


class GumbelQuantiser(nn.Module):
    """A product quantiser, which picks an entry of each group by Gumbel-softmax."""

    def __init__(self, input_dim: int, groups: int, entries: int, width: int) -> None:
        super().__init__()
        self.scorer = nn.Linear(input_dim, groups * entries)
        nn.init.normal_(self.scorer.weight)
        nn.init.zeros_(self.scorer.bias)
        self.codebook = nn.Parameter(torch.rand(groups, entries, width // groups))

    def noise(self, x: Tensor) -> Tensor | None:
        """For `forward`. It is drawn apart, so that a compiled loss can be compared with an eager one."""
        shape = (*x.shape[:-1], *self.codebook.shape[:2])
        return gumbel_noise(x.new_empty(shape, dtype=torch.float32)) if self.training else None

    def forward(self, x: Tensor, noise: Tensor | None, temperature: Number) -> Quantised:
        # The logits reach ±100, where half precision is too coarse to rank them.
        with without_autocast(x.device):
            logits = self.scorer(x.float()).unflatten(-1, self.codebook.shape[:2])
        noisy = logits if noise is None else logits + noise
        codes = noisy.argmax(-1)
        choice = torch.zeros_like(logits).scatter_(-1, codes[..., None], 1.0)
        if self.training:
            soft = (noisy / temperature).softmax(-1)
            choice = choice + (soft - soft.detach())  # Hard forward, soft backward.
        return Quantised(torch.einsum("btgv,gvd->btgd", choice, self.codebook).flatten(2), codes, logits)


@dataclass(frozen=True)
class Wav2Vec2Config(MaskedPredictionConfig):
    """wav2vec 2.0"""

    final_dim: int = setting(256, "width in which frames are compared", at_least=1, architecture=True)
    latent_groups: int = setting(2, "codebooks", at_least=1, architecture=True)
    latent_vars: int = setting(320, "entries per codebook", at_least=2, architecture=True)
    latent_dim: int | None = setting(
        None, "width of the joined codebook entries; none: --final-dim", at_least=1, architecture=True
    )
    latent_temp: tuple[float, ...] = setting(
        (2.0, 0.5, 0.999995), "Gumbel temperature: start, floor, factor per update", above=0
    )
    num_negatives: int = setting(100, "distractors per masked frame", at_least=1)
    diversity_weight: float = setting(0.1, "weight of the loss that keeps the codebook in use", at_least=0)
    dropout_features: float = probability(0.1, "dropout on the quantiser's input")

    def check(self) -> None:
        width = self.latent_dim or self.final_dim
        if width % self.latent_groups:
            name = "--latent-dim" if self.latent_dim else "--final-dim"
            raise UserError(f"{name} {width} must be a multiple of --latent-groups {self.latent_groups}.")
        if len(self.latent_temp) != 3 or self.latent_temp[2] > 1:
            raise UserError(
                "--latent-temp takes start,floor,factor with a factor of at most 1, as in 2,0.5,0.999995."
            )


class Wav2Vec2(MaskedPrediction):
    def __init__(self, config: Wav2Vec2Config, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.config = config
        width = config.latent_dim or config.final_dim
        self.quantiser = GumbelQuantiser(
            backbone.frontend.target_dim, config.latent_groups, config.latent_vars, width
        )
        self.target_projection = nn.Linear(width, config.final_dim)
        self.context_projection = nn.Linear(backbone.encoder.output_dim, config.final_dim)

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        drawn = self.masker(examples, rng)
        rows, masked = drawn["masked"].shape
        # Uniform over the row's other masked frames: draw from one fewer, and step over the frame itself.
        others = rng.integers(masked - 1, size=(rows, masked, self.config.num_negatives))
        drawn["negatives"] = torch.from_numpy(others + (others >= np.arange(masked)[:, None]))
        return Targets(drawn, rows * masked)

    def temperature(self, progress: Progress) -> float:
        start, floor, factor = self.config.latent_temp
        return max(floor, start * factor**progress.updates)

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        config = self.config
        drawn = batch.targets.tensors
        count = batch.targets.count
        embedded, hidden, penalty = self.masked_pass(batch, context)
        features = dropout(
            gather_frames(embedded.quantiser_input, drawn["masked"]), config.dropout_features, self.training
        )
        noise = self.quantiser.noise(features)
        contrastive, soft_perplexity, correct, code_counts, tied = self._score(
            hidden, features, drawn["masked"], drawn["negatives"], noise, self.temperature(context.progress)
        )
        size = config.latent_groups * config.latent_vars
        diversity = (size - soft_perplexity) * (config.diversity_weight * count / size)
        return Loss(
            contrastive + diversity + penalty,
            {
                "accuracy": (correct, count),
                "loss_contrastive": (contrastive, count),
                "loss_diversity": (diversity, count),
                "loss_feature_penalty": (penalty, count),
                "prob_perplexity": (soft_perplexity * count, count),
                "code_shares": (code_counts, count),
                "tied_negatives": (tied, drawn["negatives"].numel()),
            },
        )

    @one_graph()
    def _score(
        self,
        hidden: Tensor,
        features: Tensor,
        masked: Tensor,
        negatives: Tensor,
        noise: Tensor | None,
        temperature: Number,
    ) -> tuple[Tensor, ...]:
        """The contrastive loss, the soft perplexity, and counts of right answers, codes and ties."""
        quantised = self.quantiser(features, noise, temperature)
        logits, tied = self._contrast(gather_frames(hidden, masked), quantised, negatives)
        contrastive = -logits.log_softmax(-1)[..., 0].sum()
        shares = quantised.logits.softmax(-1).mean((0, 1))  # (groups, entries)
        soft_perplexity = (-(shares * (shares + 1e-7).log()).sum(-1)).exp().sum()

        # A frame whose negatives were all ruled out wins by default, which is not a correct answer.
        correct = (logits[..., 0] > logits[..., 1:].amax(-1)) & ~tied.all(-1)
        first_entries = torch.arange(0, shares.numel(), shares.size(1), device=logits.device)
        code_counts = histogram(quantised.logits.argmax(-1) + first_entries, shares.numel()).view_as(shares)
        return contrastive, soft_perplexity, correct.sum(), code_counts, tied.sum()

    def _contrast(self, hidden: Tensor, quantised: Quantised, negatives: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (rows, masked, 1 + negatives), the truth first, and the negatives tied with it."""
        predictions = self.context_projection(hidden).float()
        targets = self.target_projection(quantised.vectors).float()
        with without_autocast(hidden.device):
            # Every pair in one product: far smaller than a copy of the targets for each negative.
            similarity = F.normalize(predictions, dim=-1) @ F.normalize(targets, dim=-1).transpose(1, 2)
        negative_codes = gather_frames(quantised.codes, negatives.flatten(1)).unflatten(
            1, negatives.shape[1:]
        )
        tied = (negative_codes == quantised.codes[:, :, None]).all(-1)
        true = similarity.diagonal(dim1=1, dim2=2)[..., None]
        false = similarity.gather(2, negatives).masked_fill(tied, -torch.inf)
        return torch.cat([true, false], dim=-1) / self.config.logit_temp, tied

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        return super().metrics(means, progress) | {
            "trivial_accuracy": 1 / (self.config.num_negatives + 1),
            "code_perplexity": perplexity(means["code_shares"]),
            "codebook_size": self.config.latent_groups * self.config.latent_vars,
            "temperature": self.temperature(progress),
        }

    def collapse(self, metrics: dict[str, float]) -> str | None:
        groups, entries = self.config.latent_groups, self.config.latent_vars
        if metrics["code_perplexity"] >= groups * (1 + min(1, 0.1 * (entries - 1))):
            return None
        return (
            f"The codebook has collapsed (code_perplexity {metrics['code_perplexity']:.1f}, where {groups} "
            f"is the least and {groups * entries} the most), which makes the loss look good. The likely "
            "cause is too high a learning rate, too low a --diversity-weight, too small a --max-duration, "
            "or silent audio."
        )

"""The Zipformer's sizes. The defaults are the wide variant."""

from dataclasses import dataclass, fields
from typing import Any

from earful.errors import UserError
from earful.models.zipformer.schedules import RegulariserConfig
from earful.settings import flag, setting

PerStack = tuple[int, ...]


def _per_stack(default: PerStack, help: str, architecture: bool = True, **rules: Any) -> PerStack:
    help += ": one number per stack, or one for all"
    return setting(default, help, at_least=1, architecture=architecture, **rules)


@dataclass(frozen=True)
class StackSizes:
    downsampling_factor: int
    num_encoder_layers: int
    encoder_dim: int
    encoder_unmasked_dim: int
    feedforward_dim: int
    num_heads: int
    query_head_dim: int
    value_head_dim: int
    pos_head_dim: int
    cnn_module_kernel: int


@dataclass(frozen=True)
class ZipformerConfig(RegulariserConfig):
    """Zipformer"""

    downsampling_factor: tuple[int, ...] = setting(
        (1, 2, 4, 8, 4, 2), "each stack divides the frame rate by this", at_least=1, architecture=True
    )
    num_encoder_layers: tuple[int, ...] = _per_stack((2, 2, 3, 4, 3, 2), "layers")
    encoder_dim: tuple[int, ...] = _per_stack((192, 256, 448, 768, 448, 192), "width")
    encoder_unmasked_dim: tuple[int, ...] = _per_stack(
        (192, 192, 256, 256, 256, 192),
        "channels that the feature mask spares",
        architecture=False,
        needs=("--regularisers 1", lambda settings: settings.regularisers),
    )
    feedforward_dim: tuple[int, ...] = _per_stack((512, 768, 1024, 1536, 1024, 768), "feed-forward width")
    num_heads: tuple[int, ...] = _per_stack((4, 4, 4, 8, 4, 4), "attention heads")
    query_head_dim: tuple[int, ...] = _per_stack((32,), "size of a head's queries and keys")
    value_head_dim: tuple[int, ...] = _per_stack((12,), "size of a head's values")
    pos_head_dim: tuple[int, ...] = _per_stack((4,), "size of a head's positional queries")
    cnn_module_kernel: tuple[int, ...] = _per_stack((31, 31, 15, 15, 15, 31), "convolution kernel, odd")
    pos_dim: int = setting(48, "size of the relative position code, even", at_least=2, architecture=True)
    feedforward_dropout: float | None = setting(
        None, "shared over time, so small batches want little; none: 0.3, falling to 0.1", at_least=0, below=1
    )
    checkpoint_activations: bool = setting(False, "save memory by recomputing layers in the backward pass")

    def stacks(self) -> list[StackSizes]:
        columns = [getattr(self, field.name) for field in fields(StackSizes)]
        count = len(self.downsampling_factor)
        return [StackSizes(*(column[index % len(column)] for column in columns)) for index in range(count)]

    def check(self) -> None:
        count = len(self.downsampling_factor)
        for field in fields(StackSizes):
            given = len(getattr(self, field.name))
            if given not in (1, count):
                raise UserError(
                    f"{flag(field.name)} has {given} numbers, but --downsampling-factor makes {count} "
                    f"stacks. Give {count}, or one for all."
                )
        if self.pos_dim % 2:
            raise UserError(f"--pos-dim must be even, not {self.pos_dim}.")
        for stack in self.stacks():
            if stack.cnn_module_kernel % 2 == 0:
                raise UserError(f"--cnn-module-kernel must be odd, not {stack.cnn_module_kernel}.")
            if min(stack.encoder_dim, stack.feedforward_dim) < 2:
                raise UserError("--encoder-dim and --feedforward-dim must be at least 2.")
            if self.regularisers and stack.encoder_unmasked_dim > stack.encoder_dim:
                raise UserError(
                    f"--encoder-unmasked-dim {stack.encoder_unmasked_dim} exceeds its stack's --encoder-dim "
                    f"{stack.encoder_dim}. Lower it."
                )

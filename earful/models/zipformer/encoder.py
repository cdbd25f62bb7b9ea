"""A chain of stacks, each at its own frame rate and width. All take and return 50 Hz."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from earful.layers.dropout import dropout
from earful.layers.graph import one_graph
from earful.layers.padding import extend_with_edges, padding_mask
from earful.models.backbone import Encoder
from earful.models.zipformer.attention import position_table
from earful.models.zipformer.config import ZipformerConfig
from earful.models.zipformer.layer import Bypass, ZipformerLayer
from earful.models.zipformer.schedules import PassState, Schedules
from earful.progress import ForwardContext

_POSITION_DROPOUT = 0.15
_FEATURE_MASK_CHANCE = 0.125
_LAYER_SKIP_WARM_UP = 4000


class Stack(nn.Module):
    def __init__(self, config: ZipformerConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.sizes = sizes = config.stacks()[index]
        self.layers = nn.ModuleList()
        for number in range(sizes.num_encoder_layers):
            # Skipping is relaxed one layer after another, from the input on.
            begin, end = (
                _LAYER_SKIP_WARM_UP * (index + 1 + n / sizes.num_encoder_layers) / (len(config.stacks()) + 1)
                for n in (number, number + 1)
            )
            skip = {begin: 0.5, end: 0.035 * math.sqrt(sizes.downsampling_factor)}
            self.layers.append(ZipformerLayer(config, sizes, skip))
            self.layers[-1].load_state_dict(self.layers[0].state_dict())  # As published, all start alike.
        if sizes.downsampling_factor > 1:
            self.downsample_logits = nn.Parameter(torch.zeros(sizes.downsampling_factor))
            self.schedules = Schedules(config)
            self.out_combiner = Bypass(sizes.encoder_dim, self.schedules)

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None,
        table: Tensor,
        kept_halves: Tensor | None,
        context: ForwardContext,
    ) -> Tensor:
        """`table` holds the position codes for the frames of `x`."""
        factor = self.sizes.downsampling_factor
        frames = x.size(1)
        if x.size(2) != self.sizes.encoder_dim:
            x = F.pad(x, (0, self.sizes.encoder_dim - x.size(2)))  # Appends zeros, or drops channels.
        if factor == 1:
            return self._run_layers(x, lengths, table, kept_halves, context)
        groups = extend_with_edges(x, lengths, 0, -frames % factor).unflatten(1, (-1, factor))
        reduced = self._downsample(groups)
        # The middle of the table. The ONNX exporter cannot follow the length of a slice.
        table = table[torch.arange(frames - reduced.size(1), frames + reduced.size(1), device=x.device)]
        lengths = None if lengths is None else -(-lengths // factor)
        reduced = self._run_layers(reduced, lengths, table, kept_halves, context)
        combined = self._upsample(groups, reduced, self.schedules.draw(x, self.training, context))
        return combined.flatten(1, 2)[:, :frames].contiguous()  # Other strides would need other graphs.

    @one_graph()
    def _downsample(self, groups: Tensor) -> Tensor:
        """(batch, reduced frames, factor, width) -> (batch, reduced frames, width)"""
        return (groups * self.downsample_logits.softmax(0)[:, None]).sum(2)

    @one_graph()
    def _upsample(self, groups: Tensor, reduced: Tensor, state: PassState) -> Tensor:
        """Blend each reduced frame into all frames of its group."""
        return self.out_combiner(groups, reduced[:, :, None], state)

    def _run_layers(
        self,
        x: Tensor,
        lengths: Tensor | None,
        table: Tensor,
        kept_halves: Tensor | None,
        context: ForwardContext,
    ) -> Tensor:
        padding = padding_mask(lengths, x.size(1))
        mask = self._feature_mask(kept_halves)
        positions = dropout(table, _POSITION_DROPOUT, self.training)
        x = x if mask is None else x * mask
        recomputed = self.config.checkpoint_activations and self.training
        for layer in self.layers:
            assert isinstance(layer, ZipformerLayer)
            inputs = x, positions, padding, mask, layer.schedules.draw(x, self.training, context)
            x = checkpoint(layer, *inputs, use_reentrant=False) if recomputed else layer(*inputs)
        return x

    def _feature_mask(self, kept_halves: Tensor | None) -> Tensor | None:
        """(batch, 1, 2) -> (batch, 1, width): each bit covers half of the channels that may be masked."""
        width, spared = self.sizes.encoder_dim, self.sizes.encoder_unmasked_dim
        if kept_halves is None or spared == width:
            return None
        first = (width - spared) // 2
        halves = [
            kept_halves[..., :1].expand(-1, -1, first),
            kept_halves[..., 1:].expand(-1, -1, width - spared - first),
        ]
        return F.pad(torch.cat(halves, dim=-1), (spared, 0), value=1)


class Zipformer(Encoder):
    def __init__(self, config: ZipformerConfig) -> None:
        super().__init__()
        widths = [stack.encoder_dim for stack in config.stacks()]
        self.input_dim = widths[0]
        self.output_dim = max(widths)
        self.layer_dims = tuple(widths)
        self.config = config
        self.stacks = nn.ModuleList(Stack(config, index) for index in range(len(widths)))

    def each_layer(self, x: Tensor, lengths: Tensor | None, context: ForwardContext) -> Iterator[Tensor]:
        kept_halves = None
        if self.training and self.config.regularisers:  # The second half is kept only if the first is.
            draws = torch.rand(len(x), 1, 2, device=x.device)
            first, second = (draws >= _FEATURE_MASK_CHANCE).unbind(-1)
            kept_halves = torch.stack([first, first & second], dim=-1).to(x.dtype)
        table = position_table(x.size(1), self.config.pos_dim, x.device).to(x.dtype)
        for stack in self.stacks:
            x = stack(x, lengths, table, kept_halves, context)
            yield x

    def finish(self, outputs: list[Tensor]) -> Tensor:
        """Each channel comes from the last stack that has it."""
        x = outputs[-1]
        for output in reversed(outputs):
            if output.size(2) > x.size(2):
                x = torch.cat([x, output[..., x.size(2) :]], dim=-1)
        return x

"""ScaledAdam (Yao et al., 2024): steps in proportion to each tensor's RMS, whose size is learned apart."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from earful.settings import Settings, setting

_BETA1, _BETA2, _EPSILON = 0.9, 0.98, 1e-8
_SCALAR_RATE, _SCALAR_MAX = 0.1, 10.0  # A scalar is a tensor of one element. Sizes learn at its rate too.
_MIN_RMS, _MAX_RMS = 1e-5, 3.0
_SIZE_PERIOD, _CLIPPING_PERIOD = 4, 100
_EARLY_THRESHOLDS = {10: 4, 20: 10, 40: 20}  # step -> rank of the norm that stands in for the median
_BLOCK = 256
_ROWS_IN_CACHE = 2048


@dataclass(frozen=True)
class ScaledAdamConfig(Settings):
    """ScaledAdam"""

    base_lr: float = setting(0.045, "learning rate, relative to each tensor's RMS", above=0)
    clipping_scale: float = setting(
        2.0, "clip at this multiple of the recent median norm; 0 is off", at_least=0
    )


class _Packing:
    """Lays tensors out as the rows of one matrix, so that an operation on all of them is one kernel."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        self.shapes = [tensor.shape for tensor in tensors]
        self.rows = [-(-tensor.numel() // _BLOCK) for tensor in tensors]
        self.sizes = torch.tensor([float(tensor.numel()) for tensor in tensors], device=device)
        self._owner = torch.arange(len(tensors)).repeat_interleave(torch.tensor(self.rows)).to(device)
        self._offsets = torch.tensor([0, *self.rows]).cumsum(0).to(device)
        self._fill = [[t.new_zeros(-t.numel() % _BLOCK)] if t.numel() % _BLOCK else [] for t in tensors]
        # A CPU is faster if it takes a few tensors through all operations while they are in its cache.
        starts = [0, *accumulate(self.rows)]
        size = _ROWS_IN_CACHE if device.type == "cpu" else starts[-1]
        bounds = sorted({len(tensors), *(bisect_left(starts, row) for row in range(0, starts[-1], size))})
        self._parts = [(slice(a, b), slice(starts[a], starts[b])) for a, b in pairwise(bounds)]

    def pack(self, tensors: Sequence[Tensor], which: slice = slice(None)) -> Tensor:
        pairs = zip(tensors[which], self._fill[which], strict=True)
        pieces = [piece for tensor, fill in pairs for piece in (tensor, *fill)]
        flat = torch._utils._flatten_dense_tensors(pieces)  # One call, where `cat` needs one for each tensor.
        return (flat if len(pieces) > 1 else flat.clone()).view(-1, _BLOCK)

    def in_parts(self, tensors: Sequence[Tensor]) -> Callable[[], Iterable[tuple[slice, Tensor]]]:
        """Each call gives packed copies of a few tensors at a time, with their rows. A sole part is kept."""
        if len(self._parts) > 1:
            return lambda: ((rows, self.pack(tensors, which)) for which, rows in self._parts)
        whole = [(slice(None), self.pack(tensors))]
        return lambda: whole

    def views(self, packed: Tensor) -> list[Tensor]:
        parts = zip(packed.split(self.rows), self.shapes, strict=True)
        return [rows.flatten()[: shape.numel()].view(shape) for rows, shape in parts]

    def total(self, per_row: Tensor) -> Tensor:
        """(rows,) -> (tensors,). `index_add` rounds differently on each GPU, so ranks would drift."""
        return torch.segment_reduce(per_row, "sum", offsets=self._offsets, unsafe=True)

    def squares(self, packed: Tensor) -> Tensor:
        return self.total(torch.linalg.vector_norm(packed, dim=1).square())

    def squares_and_products(
        self, parts: Iterable[tuple[slice, Tensor]], packed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each tensor's dot product with itself, and with its rows of `packed`."""
        per_row = [
            (torch.linalg.vector_norm(part, dim=1).square(), (part * packed[rows]).sum(1))
            for rows, part in parts
        ]
        squares, products = zip(*per_row, strict=True)
        return self.total(torch.cat(squares)), self.total(torch.cat(products))

    def spread(self, per_tensor: Tensor) -> Tensor:
        """(tensors,) -> (rows, 1)"""
        return per_tensor[self._owner, None]


class ScaledAdam(torch.optim.Optimizer):
    """Groups differ in their rate only: clipping spans them all. Every gradient must exist and be finite.

    The parameters become views of one matrix, so the model must be on its device already.
    """

    def __init__(self, config: ScaledAdamConfig, groups: list[dict[str, nn.Parameter]]) -> None:
        super().__init__([{"params": list(group.items())} for group in groups], {"lr": config.base_lr})
        self._clipping_scale = config.clipping_scale
        self._parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._packing = _Packing(self._parameters)
        self._is_scalar = self._packing.sizes == 1
        self._scalars = [parameter for parameter in self._parameters if parameter.numel() == 1]
        self._packed: dict[str, Tensor] = {}
        self._weights = self._packing.pack([parameter.data for parameter in self._parameters])
        for parameter, view in zip(self._parameters, self._packing.views(self._weights), strict=True):
            parameter.data = view

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._packed = {}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        packing = self._packing
        state = self._packed or self._pack_state()
        step = int(state["step"])
        grads = packing.in_parts([parameter.grad for parameter in self._parameters])
        weights = self._weights
        squares, products = packing.squares_and_products(grads(), weights)
        rate = torch.cat(
            [weights.new_full((len(group["params"]),), group["lr"]) for group in self.param_groups]
        )
        clipping = self._clipping_factor(squares, step) if self._clipping_scale and step else 1.0
        correction = 1 - _BETA2 ** (step + 1)

        state["size_gradients"][:, step % _SIZE_PERIOD] = clipping * products
        growth = None
        if step % _SIZE_PERIOD == _SIZE_PERIOD - 1:
            state["rms"].copy_((packing.squares(weights) / packing.sizes).sqrt())
            growth = packing.spread(self._growth(rate, correction))
        root = correction**0.5 if correction < 0.99 else 1.0
        step_size = packing.spread(
            rate * root * torch.where(self._is_scalar, _SCALAR_RATE, state["rms"].clamp(min=_MIN_RMS))
        )
        for rows, grad in grads():
            clipped = grad.mul_(clipping)
            momentum = state["momentum"][rows].mul_(_BETA1)
            if growth is not None:
                momentum.addcmul_(weights[rows], growth[rows], value=1 - _BETA1)
            second_moment = (
                state["second_moment"][rows].mul_(_BETA2).addcmul_(clipped, clipped, value=1 - _BETA2)
            )
            normalised = clipped.div_(second_moment.sqrt().add_(_EPSILON * root))
            weights[rows].add_(momentum.addcmul_(normalised, step_size[rows], value=_BETA1 - 1))
        if self._scalars:
            torch._foreach_clamp_min_(self._scalars, -_SCALAR_MAX)
            torch._foreach_clamp_max_(self._scalars, _SCALAR_MAX)
        state["step"].add_(1)

    def _growth(self, rate: Tensor, correction: float) -> Tensor:
        """The relative change of each tensor's size."""
        rms = self._packed["rms"]
        gradients = self._packed["size_gradients"]
        moment = self._packed["size_moment"].lerp_(gradients.square().mean(1), 1 - _BETA2**_SIZE_PERIOD)
        growth = -rate * (_SCALAR_RATE * correction**0.5) * gradients.sum(1) / (moment.sqrt() + _EPSILON)
        growth = growth.masked_fill(rms < _MIN_RMS, 0).clamp(-0.1, 0.1).minimum((_MAX_RMS - rms) / rms)
        return growth.masked_fill(self._is_scalar, 0)

    def _clipping_factor(self, squares: Tensor, step: int) -> Tensor:
        norms = self._packed["norms"]
        median = self._packed["median_norm"]
        weight = torch.where(self._is_scalar, _SCALAR_RATE, self._packed["rms"])
        norm = (weight.square() * squares).sum().sqrt()
        norms[step % _CLIPPING_PERIOD] = norm
        if step in _EARLY_THRESHOLDS:  # Doubled, as so few norms give a poor estimate.
            median.copy_(2 * norms[1 : step + 1].sort().values[_EARLY_THRESHOLDS[step]])
        elif step % _CLIPPING_PERIOD == 0:
            median.copy_(norms.sort().values[_CLIPPING_PERIOD // 2])
        # There is no median before step 10, nor just after clipping was turned on in mid-run.
        return torch.where(median > 0, self._clipping_scale * median / (norm + 1e-20), 1).clamp(max=1)

    def _pack_state(self) -> dict[str, Tensor]:
        """Join loaded or fresh state. Each parameter's entry becomes a view, and is saved as usual."""
        like = self._parameters[0]
        fresh = {
            "step": torch.tensor(0),
            "norms": like.new_zeros(_CLIPPING_PERIOD),
            "median_norm": like.new_zeros(()),
        }
        loaded = next((entry for entry in self.state.values() if entry), fresh)
        shared = {name: loaded[name] for name in fresh}
        entries = [self.state[parameter] or _fresh_state(parameter) for parameter in self._parameters]
        views: dict[str, Sequence[Tensor]] = {}
        for name in ("momentum", "second_moment"):
            self._packed[name] = self._packing.pack([entry[name] for entry in entries])
            views[name] = self._packing.views(self._packed[name])
        for name in ("rms", "size_moment", "size_gradients"):
            self._packed[name] = torch.stack([entry[name] for entry in entries])
            views[name] = self._packed[name].unbind()
        for index, parameter in enumerate(self._parameters):
            self.state[parameter] = shared | {name: parts[index] for name, parts in views.items()}
        self._packed |= shared
        return self._packed


def _fresh_state(parameter: Tensor) -> dict[str, Tensor]:
    return {
        "momentum": torch.zeros_like(parameter),
        "second_moment": torch.zeros_like(parameter),
        "rms": parameter.square().mean().sqrt(),
        "size_moment": parameter.new_zeros(()),
        "size_gradients": parameter.new_zeros(_SIZE_PERIOD),
    }

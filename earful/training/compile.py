"""--compile: every graph is built and its gradients are checked before the first update, or none is used."""

import logging
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, product
from pathlib import Path

import torch
from torch import Tensor

from earful.batch import Batch
from earful.errors import UserError, explain, is_out_of_memory
from earful.io import atomic
from earful.progress import Progress
from earful.runtime.signals import StopRequest
from earful.runtime.world import World
from earful.training.graphs import Graphs, Stopped, graphs_compiled
from earful.training.step import Stepper
from earful.training.trial import release_memory, reserving_update_memory, trial_pass, unfrozen, wait_for

logger = logging.getLogger(__name__)

_TIMED_ROUNDS = 3
_MOST_SETS_OF_GRAPHS = 3  # Single rows need a set of their own. A set for each length would take hours.
_LONGEST_CAUSE = 400
_ROUNDING_MARGIN = 4
_TOLERANCE = 0.02  # Besides that. At a Balancer's limit, rounding decides whether it alters a channel.
_NEGLIGIBLE = 1e-4  # Of the whole gradient's norm.
_FEWEST_ELEMENTS = 16  # The rounding error of fewer is too erratic to judge by, so they are pooled.
_POOL = "the smallest parameters"
_FP16_STEP = 16

Gradients = dict[str, Tensor]


def compile_model(
    stepper: Stepper,
    sample: Batch,
    shapes: Iterator[Batch],
    progress: Progress,
    cache: Path | None,
    stop_request: StopRequest | None = None,
) -> None:
    """`shapes` covers those of the run. Kernels are tuned on the first; `sample` is smaller.

    Every rank must call it. A later batch that fits no graph runs eagerly, so the compiler cannot end a run.
    """
    required, world = stepper.config.compile is True, stepper.world.with_long_timeout()
    began, before = time.monotonic(), graphs_compiled()
    cached = cache and cache / f"{world.device.type}-{world.device.index or 0}.bin"  # Keys name the device.
    from_cache = cached is not None and _load(cached)
    logger.info(
        "Compiling the model%s.", f", with the cache in {cache}" if from_cache else ". It takes minutes"
    )
    stepper.graphs, graphs, problem, gain = None, Graphs(stepper.objective, stop_request), None, None
    try:
        with reserving_update_memory(stepper):
            timed = not (required or stepper.config.deterministic)
            gain = _build(stepper, graphs, shapes, sample, progress, timed)
    except Stopped:
        pass
    except Exception as error:  # The compiler fails in many ways, and none may cost the run.
        logger.debug("Compiling failed.", exc_info=True)
        problem = _cause(error)

    release_memory()
    problems, gains, stops = zip(*world.gather((problem, gain, bool(stop_request))), strict=True)
    if any(stops):  # The trainer stops at once.
        return
    if failed := [rank for rank, problem in enumerate(problems) if problem]:
        where = f" on rank {failed[0]}" if world.size > 1 else ""
        message = f"Compiling failed{where}: {problems[failed[0]].rstrip('.')}."
        if required:
            raise UserError(f"{message} Use --compile 0, or --compile auto, which falls back to it.")
        logger.warning("%s Going on in eager mode, as with --compile 0.", message)
        return
    if cached:
        _store(cached, world)
    logger.info(
        f"Compiled {graphs_compiled() - before} graphs in {time.monotonic() - began:.0f} s. Their gradients "
        "agree with the eager ones."
    )
    if gain is not None:
        gain = statistics.median(gains)
        logger.info(
            f"They run at {gain:.2f} × the eager speed{'' if gain > 1 else ', so they are not used'}."
        )
    if gain is None or gain > 1:
        stepper.graphs = graphs


def _build(
    stepper: Stepper, graphs: Graphs, shapes: Iterator[Batch], sample: Batch, progress: Progress, timed: bool
) -> float | None:
    largest, late = next(shapes), unfrozen(stepper, progress)
    counts = []
    for batch in chain([largest], shapes):
        known = graphs_compiled()
        for phase, costliest in product(dict.fromkeys([late, progress]), (True, False)):
            checked = graphs_compiled()
            with graphs.in_use():
                trial_pass(stepper, batch, phase, costliest)
            # A pass that needed a new graph is the one that can check it.
            needs_check = graphs_compiled() > checked or (batch is largest and costliest)
            if needs_check and (found := find_difference(stepper, graphs, batch, sample, phase, costliest)):
                raise UserError(found)
        if new := graphs_compiled() - known:
            counts.append(new)
            rows = len(batch.waveforms)
            logger.info("  %d graphs for micro-batches like %d × %.1f s", new, rows, batch.seconds / rows)
            if sum(counts) > _MOST_SETS_OF_GRAPHS * max(counts):
                raise UserError(f"torch {torch.__version__} keeps compiling for new lengths")
    graphs.closed = True
    return (
        _seconds(stepper, None, largest, late) / _seconds(stepper, graphs, largest, late) if timed else None
    )


def _seconds(stepper: Stepper, graphs: Graphs | None, batch: Batch, progress: Progress) -> float:
    laps = []
    with graphs.in_use() if graphs else nullcontext():
        for _ in range(_TIMED_ROUNDS):
            began = time.perf_counter()
            for costliest in (True, False):
                trial_pass(stepper, batch, progress, costliest)
            wait_for(stepper.world.device)
            laps.append(time.perf_counter() - began)
    return min(laps)


def _cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return "it ran out of memory, which a lower --max-duration would avoid"
    inner = getattr(error, "inner_exception", error)
    text = explain(inner) or f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0]}"
    return text[:_LONGEST_CAUSE]


def _load(path: Path) -> bool:
    """torch's own cache is in /tmp, which a requeued job loses. It ignores entries that do not apply."""
    try:
        return path.exists() and torch.compiler.load_cache_artifacts(path.read_bytes()) is not None
    except Exception:  # Damaged, or from another torch. It will be replaced.
        logger.debug("Could not read %s.", path, exc_info=True)
        return False


def _store(path: Path, world: World) -> None:
    if world.rank != (world.device.index or 0):  # The first machine writes for all.
        return
    try:
        if artifacts := torch.compiler.save_cache_artifacts():
            path.parent.mkdir(exist_ok=True)
            with atomic.replacing(path) as scratch:
                scratch.write_bytes(artifacts[0])
    except Exception as error:
        logger.warning("Could not write %s, so a resumed run will compile again: %s", path, error)


def find_difference(
    stepper: Stepper, graphs: Graphs, batch: Batch, sample: Batch, progress: Progress, costliest: bool
) -> str | None:
    """Describe the worst gradient that differs in a training pass, for which the graphs must exist.

    Both passes draw the same numbers. `sample` is small enough for a pass in float32.
    """
    with _without_dropout(stepper, graphs):
        rounding = _rounding(stepper, sample if sample.seconds < batch.seconds else batch, progress)
    eager, weight = _finite_gradients(stepper, batch, progress, costliest)
    with graphs.in_use():
        trial_pass(stepper, batch, progress, costliest, weight)
    return _compare(_on_host(stepper), eager, rounding)


def _rounding(stepper: Stepper, sample: Batch, progress: Progress) -> dict[str, float]:
    """Each eager gradient's relative error, and no less than the median one. Empty in float32."""
    if (precision := stepper.dtype) == torch.float32:
        return {}
    rounded, weight = _finite_gradients(stepper, sample, progress, True)
    try:
        stepper.dtype = torch.float32
        trial_pass(stepper, sample, progress, True, weight)
    finally:
        stepper.dtype = precision
    exact = _on_host(stepper)
    errors = {name: _norm(g - exact[name]) / _norm(g) for name, g in rounded.items() if g.any()}
    usual = statistics.median(errors.values() or [0])
    return {name: max(errors.get(name, 0), usual) for name in exact}


def _compare(compiled: Gradients, eager: Gradients, rounding: dict[str, float]) -> str | None:
    sizes = {name: _norm(gradient) for name, gradient in eager.items()}
    floor = _NEGLIGIBLE * math.hypot(*sizes.values()) + torch.finfo().tiny
    excess = {}
    for name, size in sizes.items():
        if not math.isfinite(error := _norm(compiled[name] - eager[name])):
            return f"the compiled gradient of {name} is not finite"
        if error > (_ROUNDING_MARGIN * rounding.get(name, 0) + _TOLERANCE) * size + floor:
            excess[name] = error / (size + floor)
    if not excess:
        return None
    worst = max(excess, key=excess.__getitem__)
    return f"{len(excess)} compiled gradients differ from eager ones, that of {worst} by {excess[worst]:.0%}"


def _finite_gradients(
    stepper: Stepper, batch: Batch, progress: Progress, costliest: bool
) -> tuple[Gradients, float]:
    """The eager ones, and the loss scale that they have. In fp16 that is lowered until they are finite."""
    weight = max(1, stepper.scale / _FP16_STEP)
    while True:
        trial_pass(stepper, batch, progress, costliest, weight)
        gradients = _on_host(stepper)
        if all(gradient.isfinite().all() for gradient in gradients.values()):
            return gradients, weight
        if weight <= 1:
            raise UserError("the eager gradients are not finite, so the compiled ones cannot be checked")
        weight /= _FP16_STEP


@contextmanager
def _without_dropout(stepper: Stepper, graphs: Graphs) -> Iterator[None]:
    """For eager passes only, as a graph that is compiled meanwhile would never train."""
    stepper.objective.train()
    for part in graphs.drawing:
        part.training = False
    try:
        yield
    finally:
        stepper.objective.train()


def _on_host(stepper: Stepper) -> Gradients:
    gradients = {
        name: torch.zeros(p.numel()) if p.grad is None else p.grad.flatten().to("cpu", copy=True)
        for name, p in stepper.parameters.items()
    }
    small = [gradients.pop(name) for name in list(gradients) if len(gradients[name]) < _FEWEST_ELEMENTS]
    return gradients | ({_POOL: torch.cat(small)} if small else {})


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()

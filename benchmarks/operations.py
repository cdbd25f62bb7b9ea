"""What one update of `earful pretrain` launches outside compiled graphs: `python -m benchmarks.operations`.

A GPU's host spends some 30 µs on each launch, so this count bounds the speed there. It needs no GPU: the
models have Base's depth but are narrow, and their graphs are traced as for a GPU, but run without kernels.
"""

import argparse
import io
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.synthetic import write_corpus
from earful.cli.main import main as earful
from earful.progress import Progress
from earful.training.compiling import graphs
from earful.training.reporter import Reporter

_NARROW = (
    "--conv-feature-layers [(16,10,5)]+[(16,3,2)]*4+[(16,2,2)]*2 --encoder-embed-dim 32 "
    "--encoder-ffn-embed-dim 64 --encoder-attention-heads 2 --conv-pos 8 --conv-pos-groups 2"
)
MODELS = {
    "HuBERT": f"{_NARROW} --final-dim 16",
    "wav2vec2": f"{_NARROW} --final-dim 16 --objective wav2vec2",
    "WavLM": f"{_NARROW} --final-dim 16 --objective wavlm",
    "BEST-RQ": f"{_NARROW} --codebook-size 64 --objective bestrq",
    "data2vec2": f"{_NARROW} --decoder-dim 16 --num-masks 2 --objective data2vec2",
    "DinoSR": f"{_NARROW} --codebook-size 16 --objective dinosr",
    "Zipformer": (
        "--encoder zipformer --frontend fbank --fbank-channels 2,4,8 --encoder-dim 16 "
        "--encoder-unmasked-dim 12 --feedforward-dim 24 --num-heads 2 --query-head-dim 8 "
        "--cnn-module-kernel 15"
    ),
}
_LABELLED = ("HuBERT", "WavLM", "Zipformer")
_GRAPH_EVENTS = ("Torch-Compiled Region", "CompiledFunction")
_COUNTED = range(12, 20)  # ScaledAdam clips from update 10, and has a period of 4.
_SETTLED = 50


@dataclass(frozen=True)
class Count:
    operations: Counter[str]  # In all counted updates together.
    graph_calls: float
    graphs: int
    late_graphs: int

    @property
    def per_update(self) -> float:
        return self.operations.total() / len(_COUNTED)


def count(model: str, corpus: Path, compile: bool = True, updates: int = 100) -> Count:
    """`corpus` comes from `write_corpus`. Its epoch must be longer than the counted updates."""
    torch.compiler.reset()
    profiler, compiled = (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True),
        {0: graphs.graphs_compiled()},
    )

    def after_update(_: Reporter, progress: Progress) -> None:
        compiled[progress.updates] = graphs.graphs_compiled()
        if progress.updates + 1 == _COUNTED.start:
            profiler.start()
        elif progress.updates + 1 == _COUNTED.stop:
            profiler.stop()

    flags = f"{MODELS[model]} --device cpu --precision fp32 --max-duration 16 --accum-grad 1 --tensorboard 0"
    flags += f" --compile {compile:d} --max-updates {updates} --epoch-interval 1000"
    labels = ["--label-dir", str(corpus / "labels")] * (model in _LABELLED)
    with (
        tempfile.TemporaryDirectory() as exp,
        mock.patch.object(Reporter, "advance", after_update),
        mock.patch.object(graphs, "BACKEND", "aot_eager"),
        redirect_stdout(io.StringIO()),
        mock.patch("earful.train.job.logger"),  # It would warn of so small an update.
    ):
        earful(["pretrain", "--manifest-dir", str(corpus), "--exp-dir", exp, *labels, *flags.split()])
    names = [name for event in profiler.events() or [] if not event.cpu_parent for name in _launches(event)]
    operations = Counter(name for name in names if name.startswith("aten::"))
    return Count(
        operations,
        (len(names) - operations.total()) / len(_COUNTED),
        compiled[updates] - compiled[0],
        compiled[updates] - compiled[min(updates, _SETTLED)],
    )


def _launches(event: Any) -> Iterator[str]:
    """The outermost graphs and operations. A view counts only for what it does within, such as a copy."""
    if event.name.startswith(_GRAPH_EVENTS) or (event.name.startswith("aten::") and not _is_view(event.name)):
        yield event.name
    else:
        for child in event.cpu_children:
            yield from _launches(child)


@cache
def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
    in_place = name in ("aten::detach_", "aten::resolve_conj", "aten::resolve_neg")
    return in_place or any(getattr(packet, overload).is_view for overload in packet.overloads())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--verbose", action="store_true", help="list the operations")
    flags = parser.parse_args()
    print(f"Means over updates {_COUNTED.start} to {_COUNTED.stop - 1}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_corpus(Path(folder), clips=150, shortest=2, longest=5)
        for model in flags.models:
            eager, compiled = count(model, corpus, False, _COUNTED.stop), count(model, corpus)
            print(
                f"{model}: {eager.per_update:,.0f} operations in eager mode. Compiled: "
                f"{compiled.per_update:,.0f}, and {compiled.graph_calls:.0f} calls of {compiled.graphs} "
                f"graphs; {compiled.late_graphs} were compiled after update {_SETTLED}.",
                flush=True,
            )
            if flags.verbose:
                print(
                    ", ".join(
                        f"{name[6:]} {n / len(_COUNTED):g}" for name, n in compiled.operations.most_common()
                    )
                )


if __name__ == "__main__":
    main()

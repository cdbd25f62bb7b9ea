"""--compile. Two models go through Inductor. Other tests trace as it does, but generate no kernels."""

import itertools
import shutil
import signal
from functools import partial

import pytest
import torch
from kit import (
    CAUSAL,
    CONFORMER,
    DISTILL,
    NO_DROPOUT,
    START,
    SUCCESSORS,
    W2V_BERT,
    assert_near,
    assert_same_weights,
    gradients,
    make_batch,
    make_stepper,
    metrics,
    pretrain_flags,
)
from planted import wrong_gradient_backend
from processes import finish, start

from earful.models.transformer.encoder import TransformerLayer
from earful.progress import Progress
from earful.training.compile import find_difference
from earful.training.graphs import Graphs, graphs_compiled
from earful.training.step import Stepper

pytestmark = pytest.mark.slow

ONE_STACK = {"downsampling_factor": (2,), "num_encoder_layers": (2,), "encoder_dim": (16,)}
# Three lengths, too few single rows to compile for, and few convolutions to trace.
SHORT = {"max_keep_size": 48_000, "conv_feature_layers": ((8, 10, 5), (8, 79, 64))}
DROPOUT = dict.fromkeys([*NO_DROPOUT, "activation_dropout"], 0.2)
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
CONFORMERS = {"conformer": CONFORMER, "w2v-bert": W2V_BERT | {"objective": "bestrq"}, "causal": CAUSAL}
MODELS = {
    **CONFORMERS,
    "zipformer": {"encoder": "zipformer", "frontend": "fbank", **ONE_STACK, "checkpoint_activations": True},
    "transformer": {"objective": "wav2vec2", "conv_abs_limit": 0.5, "latent_temp": (2.0, 0.5, 0.9)},
    **{
        name: {"objective": name, "conv_feature_layers": SHORT["conv_feature_layers"], **own}
        for name, own in {
            "wavlm": {},
            "bestrq": {},
            "data2vec2": {},
            "dinosr": {"dinosr_heads": "per-layer"},
        }.items()
    },
}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr("earful.training.graphs.BACKEND", "aot_eager")
    from torch._inductor import config  # Deferred: it takes a second to load.

    with config.patch({"cpp.vec_isa_ok": False}):  # Where a test does build kernels, scalar ones come sooner.
        yield


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        *(pytest.param(model, "inductor", marks=needs_gxx) for model in ("zipformer", "transformer")),
        *((model, "aot_eager") for model in ("zipformer", *SUCCESSORS, *CONFORMERS)),
    ],
)
def test_compiled_gradients_are_the_eager_ones_whatever_changes(model, backend, monkeypatch):
    """Lengths, masks, draws, schedules and the loss weight all change, and two passes build every graph."""
    monkeypatch.setattr("earful.training.graphs.BACKEND", backend)
    monkeypatch.setattr("earful.layers.convolution.has_tensor_cores", lambda device: True)
    monkeypatch.setattr("earful.models.zipformer.attention._SCORE_LIMIT", 0.5)
    monkeypatch.setattr("earful.models.zipformer.attention._SCORE_PENALTY", 0.01)
    eager, compiled = (make_stepper(compile=on, **DROPOUT, **MODELS[model]) for on in (False, True))
    # Generated kernels add in another order, and the front end's gradients are sums that nearly cancel.
    relative = 3e-3 if (model, backend) == ("zipformer", "inductor") else 1e-4
    graphs = [graphs_compiled()]
    for seed, costliest in enumerate([True, False, *[None] * 14, True]):
        rows, frames = 2 + seed % 3, 41 + 7 * seed
        if (model, backend) == ("zipformer", "inductor"):
            # On a CPU, each of its many sums gets another graph beyond 4,096 terms. aot_eager has all sizes.
            rows, frames = 2, 45 + 2 * (seed % 3)
        batch = make_batch(eager.objective, rows=rows, samples=320 * frames + 80, seed=seed)
        for stepper in (eager, compiled):
            progress = Progress(seed, audio_seconds=3000 * seed**3)
            stepper.accumulate([batch], batch.targets.count, progress, costliest=costliest)
        for name, expected in gradients(eager.objective).items():
            actual = compiled.objective.get_parameter(name).grad
            assert_near(actual, expected, name, relative, absolute=1e-6)
        graphs.append(graphs_compiled())
    assert graphs[0] < graphs[2] == graphs[-1]
    assert not any("forward" in vars(module) for module in compiled.objective.modules())


def test_distillation_compiles_with_its_teacher(train):
    assert (
        "agree with the eager ones"
        in train(compile=True, max_updates=1, encoder_layers=1, **DISTILL, **SHORT).out
    )


def test_the_check_allows_for_rounding_and_no_more(monkeypatch):
    stepper = make_stepper(precision="bf16", dropout=0.1, dropout_input=0.1, encoder_layers=1)
    batch, sample = (make_batch(stepper.objective, rows, 8000) for rows in (4, 2))
    assert find_difference(stepper, Graphs(stepper.objective), batch, sample, START, True) is None
    monkeypatch.setattr("earful.training.graphs.BACKEND", wrong_gradient_backend)
    wrong = Graphs(stepper.objective.backbone.encoder)
    assert "differ" in find_difference(stepper, wrong, batch, sample, START, True)


@pytest.mark.parametrize("frames", [None, 104, 120], ids=["any length", "2.1 s", "2.5 s"])
def test_a_wrong_gradient_in_one_graph_of_a_training_layer_is_caught(train, monkeypatch, frames):
    feed_forward = TransformerLayer._feed_forward

    def with_a_graph_of_its_own(self, x):
        marked = self.training and (frames is None or x.size(1) == frames)
        return feed_forward(self, x.neg().neg() if marked else x)

    def backend(graph, inputs):
        marked = any(node.target == "neg" for node in graph.graph.nodes)
        return wrong_gradient_backend(graph, inputs) if marked else graph

    monkeypatch.setattr(TransformerLayer, "_feed_forward", with_a_graph_of_its_own)
    monkeypatch.setattr("earful.training.graphs.BACKEND", backend)
    assert "gradients differ" in train(compile=True, dropout=0.1, max_updates=1, fails=True, **SHORT).err


def test_every_graph_trains_and_no_method_falls_back_to_eager(train, monkeypatch):
    def backend(graph, inputs):
        number = len(compiled)
        compiled.append(number)
        return lambda *arguments: calls.append(number) or graph(*arguments)

    def update(self, batches, *others):
        calls.clear()
        outcome = plain_update(self, batches, *others)
        trained.append(list(calls) if len(batches[0].waveforms) > 1 else None)
        return outcome

    compiled, calls, trained, plain_update = [], [], [], Stepper.update
    monkeypatch.setattr("earful.training.graphs.BACKEND", backend)
    monkeypatch.setattr(Stepper, "update", update)
    train(compile=True, dropout=0.1, encoder_layerdrop=0, max_updates=6, **SHORT)
    trained = [numbers for numbers in trained if numbers is not None]
    assert {number for numbers in trained for number in numbers} == set(compiled)
    assert len({len(numbers) for numbers in trained}) == 1


@pytest.mark.parametrize(
    ("plant", "cause"), [("compiler_fails", "no C compiler"), ("wrong_gradient", "gradients differ")]
)
def test_a_fault_on_one_rank_leaves_both_eager(corpus, exp, tmp_path_factory, plant, cause):
    flags = {"world_size": 2, "max_updates": 4, "dropout": 0.1, "encoder_layerdrop": 0.3, **SHORT}
    output = finish(start(pretrain_flags(corpus, exp, **flags), PLANT=plant))
    assert "Warning: Compiling failed on rank 1" in output and cause in output and "Traceback" not in output
    assert "Rank 0 is eager" in output and "Rank 1 is eager" in output
    eager = tmp_path_factory.getbasetemp() / "eager on two ranks"
    if not eager.exists():
        finish(start(pretrain_flags(corpus, eager, **flags)))
    assert_same_weights(exp / "last.pt", eager / "last.pt")


def test_a_failure_is_an_error_if_compiling_was_asked_for(corpus, exp, tmp_path):
    variables = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = finish(start(pretrain_flags(corpus, exp, compile=True, **SHORT), fresh=True, **variables), 1)
    assert "Error: Compiling failed" in output and "C++ compiler" in output and "--compile 0" in output
    assert "Traceback" not in output


def test_auto_trains_on_its_graphs_and_a_finished_run_compiles_none(train, monkeypatch):
    def update(self, *arguments):
        compiled.append(self.graphs is not None)
        return plain_update(self, *arguments)

    compiled = []
    plain_update = Stepper.update
    monkeypatch.setattr(Stepper, "update", update)
    monkeypatch.setattr("earful.tasks.train.should_compile", lambda run, world: True)
    train(max_updates=1, **SHORT)
    assert compiled == [True]
    monkeypatch.setattr("earful.tasks.train.compile_model", None)
    train(max_updates=1, **SHORT)


def test_compiling_for_each_length_is_given_up(train, monkeypatch):
    monkeypatch.setattr("earful.training.compile.graphs_compiled", partial(next, itertools.count()))
    for name in ("trial_pass", "find_difference"):
        monkeypatch.setattr(f"earful.training.compile.{name}", lambda *arguments: None)
    assert f"torch {torch.__version__}" in train(compile=True, fails=True).err


def test_a_signal_ends_the_compiling(train, exp, monkeypatch):
    def signalling(graph, inputs):
        compiled.append(signal.raise_signal(signal.SIGUSR1))
        return graph

    compiled = []
    monkeypatch.setattr("earful.training.graphs.BACKEND", signalling)
    assert "update 0" in train(compile=True, **SHORT).out
    assert len(compiled) == 1 and (exp / "status").read_text() == "stopped\n"


def test_fine_tuning_has_graphs_for_both_of_its_phases(finetune, exp, tmp_path, monkeypatch):
    flags = {"use_ctc": 1, "use_transducer": 1, "freeze_finetune_updates": 2, "max_updates": 5, **SHORT}
    finetune(tmp_path / "eager", **flags)
    assert "agree with the eager ones" in finetune(compile=True, **flags).out
    losses = [[line["loss"] for line in metrics(run, "train")] for run in (exp, tmp_path / "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@needs_gxx
def test_a_run_on_generated_kernels_learns_as_an_eager_one_and_reuses_its_cache(corpus, exp, tmp_path, train):
    train(tmp_path / "eager", max_updates=12, **SHORT)
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "local")}
    output = finish(start(pretrain_flags(corpus, exp, compile=True, max_updates=6, **SHORT), **variables))
    assert output.count("graphs for micro-batches like") == 1
    for traced in ("fxgraph", "aotautograd"):  # As on another node, but for the C++ compiler's output.
        shutil.rmtree(tmp_path / "local" / traced)
    flags = pretrain_flags(corpus, exp, compile=True, max_updates=12, **SHORT)
    output = finish(start(flags, PLANT="count_cache_misses", **variables))
    assert f"with the cache in {exp}" in output and "Cache misses: 0." in output
    losses = [[line["loss"] for line in metrics(run, "train")] for run in (exp, tmp_path / "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_batch_that_fits_no_graph_runs_eagerly():
    eager, compiled = (make_stepper(compile=on) for on in (False, True))
    compiled.graphs.closed, before = True, graphs_compiled()
    for stepper in (eager, compiled):
        stepper.accumulate([make_batch(stepper.objective, rows=1, samples=2000)], 10, START)
    torch.testing.assert_close(gradients(compiled.objective), gradients(eager.objective))
    assert graphs_compiled() == before

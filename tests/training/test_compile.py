"""--compile. Most tests trace as Inductor does, but run the graphs without generating kernels."""

import itertools
import shutil
import signal
from functools import partial

import pytest
import torch
from kit import (
    START,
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

from benchmarks import operations
from benchmarks.synthetic import write_corpus
from earful.progress import Progress
from earful.training.compiling.gradient_check import find_difference
from earful.training.compiling.graphs import Graphs, graphs_compiled

pytestmark = pytest.mark.slow

ONE_STACK = {"downsampling_factor": (2,), "num_encoder_layers": (2,), "encoder_dim": (16,)}
# Three lengths, too few single rows to compile for, and few convolutions to trace.
SHORT = {"max_keep_size": 48_000, "conv_feature_layers": ((8, 10, 5), (8, 79, 64))}
MODELS = {
    "zipformer": {"encoder": "zipformer", "frontend": "fbank", **ONE_STACK, "checkpoint_activations": True},
    "transformer": {"objective": "wav2vec2", "conv_abs_limit": 0.5, "latent_temp": (2.0, 0.5, 0.9)},
    **{
        name: {"objective": name, "conv_feature_layers": SHORT["conv_feature_layers"], **own}
        for name, own in {
            "wavlm": {},
            "bestrq": {},
            "data2vec2": {"decoder_dropout": 0.0},  # A graph draws other numbers.
            "dinosr": {"dinosr_heads": "per-layer"},
        }.items()
    },
}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr("earful.training.compiling.graphs.BACKEND", "aot_eager")


@pytest.mark.parametrize("model", MODELS)
def test_compiled_gradients_are_the_eager_ones_whatever_changes(model, monkeypatch):
    """Lengths, masks, draws, schedules and the loss weight all change, and two passes build every graph."""
    monkeypatch.setattr("earful.layers.alignment.has_tensor_cores", lambda device: True)
    monkeypatch.setattr("earful.models.zipformer.attention._SCORE_LIMIT", 0.5)
    monkeypatch.setattr("earful.models.zipformer.attention._SCORE_PENALTY", 0.01)
    eager, compiled = (make_stepper(compile=on, **MODELS[model]) for on in (False, True))
    graphs = [graphs_compiled()]
    for seed, costliest in enumerate([True, False, *[None] * 14, True]):
        batch = make_batch(eager.objective, rows=2 + seed % 3, samples=320 * (41 + 7 * seed) + 80, seed=seed)
        for stepper in (eager, compiled):
            progress = Progress(seed, audio_seconds=3000 * seed**3)
            stepper.accumulate([batch], batch.targets.count, progress, costliest=costliest)
        for name, expected in gradients(eager.objective).items():
            assert_near(compiled.objective.get_parameter(name).grad, expected, name, absolute=1e-6)
        graphs.append(graphs_compiled())
    assert graphs[0] < graphs[2] == graphs[-1]
    assert not any("forward" in vars(module) for module in compiled.objective.modules())


@pytest.mark.parametrize(("model", "most"), [("HuBERT", 150), ("Zipformer", 600)])
def test_an_update_launches_few_operations_and_compiles_nothing_late(model, most, tmp_path):
    count = operations.count(model, write_corpus(tmp_path, clips=150, shortest=2, longest=5), updates=60)
    assert 50 < count.per_update <= most and count.graph_calls > 24
    assert count.graphs > 0 and count.late_graphs == 0


def test_the_check_allows_for_rounding_and_no_more(monkeypatch):
    stepper = make_stepper(precision="bf16", dropout=0.1, dropout_input=0.1, encoder_layers=1)
    batch, sample = (make_batch(stepper.objective, rows, 8000) for rows in (4, 2))
    assert find_difference(stepper, Graphs(stepper.objective), batch, sample, START) is None
    monkeypatch.setattr("earful.training.compiling.graphs.BACKEND", wrong_gradient_backend)
    assert "differ" in find_difference(
        stepper, Graphs(stepper.objective.backbone.encoder), batch, sample, START
    )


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


@pytest.mark.parametrize("gain", [0.5, 2])
def test_auto_keeps_the_graphs_if_they_are_faster(train, monkeypatch, gain):
    monkeypatch.setattr("earful.train.ranks.wants_graphs", lambda values, world: True)
    monkeypatch.setattr(
        "earful.training.compiling.switch._seconds", lambda _, graphs, *__: 1 if graphs else gain
    )
    assert ("so they are not used" in train(max_updates=1, **SHORT).out) == (gain < 1)
    assert "Compiling" not in train(max_updates=1, **SHORT).out  # The run is finished.


def test_compiling_for_each_length_is_given_up(train, monkeypatch):
    monkeypatch.setattr("earful.training.compiling.switch.graphs_compiled", partial(next, itertools.count()))
    monkeypatch.setattr("earful.training.compiling.switch.rehearse", lambda *arguments: None)
    assert "keeps compiling for new lengths" in train(compile=True, fails=True).err


def test_a_signal_ends_the_compiling(train, exp, monkeypatch):
    def signalling(graph, inputs):
        compiled.append(signal.raise_signal(signal.SIGUSR1))
        return graph

    compiled = []
    monkeypatch.setattr("earful.training.compiling.graphs.BACKEND", signalling)
    assert "Stopped on request at update 0" in train(compile=True, **SHORT).out
    assert len(compiled) == 1 and (exp / "status").read_text() == "stopped\n"


def test_fine_tuning_has_graphs_for_both_of_its_phases(finetune, exp, tmp_path, monkeypatch):
    flags = {"use_ctc": 1, "use_transducer": 1, "freeze_finetune_updates": 2, "max_updates": 5, **SHORT}
    finetune(tmp_path / "eager", **flags)
    assert "agree with the eager ones" in finetune(compile=True, **flags).out
    losses = [[line["loss"] for line in metrics(run, "train")] for run in (exp, tmp_path / "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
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

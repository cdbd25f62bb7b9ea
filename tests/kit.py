"""Tiny models, batches and corpora, and ways to run the command line."""

import csv
import json
import resource
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from earful.batch import Batch, Targets
from earful.config import tags
from earful.config.model import ModelSettings
from earful.models.conv_frontend import standard_layout
from earful.objectives.masking import positions
from earful.progress import ForwardContext, Progress
from earful.runtime.world import World
from earful.settings import flag, spell
from earful.training.step import StepConfig, Stepper

ROOT = Path(__file__).parents[1]
OBJECTIVES = ["hubert", "wav2vec2"]
SUCCESSORS = ["wavlm", "bestrq", "data2vec2", "dinosr"]
DISTILL = {"objective": "distill", "teacher": ROOT / "tests/stored/sample-recogniser.pt"}
DISTILL |= {"frontend": "conv", "encoder": "transformer"}
CLUSTERS = 12
CONFORMER = {"frontend": "kaldi", "encoder": "conformer"}
CAUSAL = CONFORMER | {"causal": True, "depthwise_causal": True}
W2V_BERT = CONFORMER | {"attention_positions": "relative-key", "depthwise_causal": True}
W2V_BERT |= {"max_left_offset": 6, "max_right_offset": 2}
WAV2VEC2_CONFORMER = {"encoder": "conformer", "attention_positions": "transformer-xl"}
WAV2VEC2_CONFORMER |= {"depthwise_norm": "batch", "final_norm": True}
MICRO = {
    "conv": {"conv_feature_layers": standard_layout(16)},
    "fbank": {"num_mel_bins": 23, "fbank_channels": (2, 4, 8)},
    "kaldi": {"num_mel_bins": 20},
    "conformer": {
        "encoder_layers": 2,
        "encoder_embed_dim": 32,
        "encoder_ffn_embed_dim": 48,
        "encoder_attention_heads": 2,
        "depthwise_kernel": 7,
        "final_dim": 16,
    },
    "transformer": {
        "encoder_layers": 2,
        "encoder_embed_dim": 32,
        "encoder_ffn_embed_dim": 64,
        "encoder_attention_heads": 2,
        "conv_pos": 8,
        "conv_pos_groups": 2,
        "final_dim": 16,
    },
    "bestrq": {"final_dim": None, "codebook_size": 16, "num_codebooks": 2},
    "data2vec2": {"final_dim": None, "decoder_dim": 8, "num_masks": 2},
    "dinosr": {"final_dim": None, "codebook_size": 8},
    "distill": {"final_dim": None},
    "zipformer": {
        "downsampling_factor": (1, 4, 2),
        "num_encoder_layers": (1,),
        "encoder_dim": (16, 24, 20),
        "encoder_unmasked_dim": (12,),
        "feedforward_dim": (24,),
        "num_heads": (2,),
        "query_head_dim": (8,),
        "value_head_dim": (4,),
        "cnn_module_kernel": (7,),
    },
}
NO_DROPOUT = dict.fromkeys(
    ["dropout", "attention_dropout", "dropout_input", "dropout_features", "encoder_layerdrop"], 0.0
)


START = Progress()
FIRST_PASS = ForwardContext(START)


def choose(changes):
    return tags.choose(changes)[0].to_values()


def micro(changes):
    choices = choose({name: value for name, value in changes.items() if name != "preset"})
    sizes = MICRO[choices["frontend"]] | MICRO[choices["encoder"]]
    return sizes | MICRO.get(choices["objective"], {})


def settings(**changes):
    heads = {"num_classes": CLUSTERS, "latent_vars": 8, "num_negatives": 10, "precision": "fp32"}
    variants = {
        "wavlm": {"position_bias": "gated"},
        "data2vec2": {"position_bias": "alibi", "conv_pos_stack": 2},
    }
    return (
        choose(changes)
        | micro(changes)
        | NO_DROPOUT
        | heads
        | variants.get(changes.get("objective"), {})
        | changes
    )


def make_objective(vocabulary=None, **changes):
    torch.manual_seed(0)
    return ModelSettings.from_values(settings(**changes)).build(vocabulary)


def make_stepper(device="cpu", world=None, **changes):
    values, world = settings(**changes), world or World(torch.device(device))
    optimizer = ModelSettings.from_values(values).build_optimizer()
    return Stepper(StepConfig.from_values(values), make_objective(**changes), optimizer, world)


def make_batch(objective, rows=2, samples=16_080, seed=0, gain=0.1):
    rng = np.random.default_rng(seed)
    audio = gain * rng.standard_normal((rows, samples), dtype=np.float32)
    labels = rng.integers(CLUSTERS, size=(rows, samples // 320))
    return Batch(torch.from_numpy(audio), objective.target_drawer()(audio, labels, rng), seed)


def masked_batch(waveforms, mask, **tensors):
    drawn = {"time_mask": mask, "masked": positions(mask.numpy()), **tensors}
    return Batch(waveforms, Targets(drawn, int(mask.sum())))


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def assert_near(actual, reference, name="", relative=1e-4, absolute=1e-5):
    assert actual.shape == reference.shape, name
    error = (actual.double() - reference.double()).norm()
    assert error <= relative * reference.double().norm() + absolute, f"{name}: off by {error:.3g}"


def melody(seconds, seed=0, rate=16_000):
    """Tones that change every 0.2 s, over a little noise: enough structure to cluster and to learn."""
    rng = np.random.default_rng(seed)
    pitches = rng.choice(200 * 1.4 ** np.arange(8), int(seconds * 5) + 1).repeat(rate // 5)[
        : int(seconds * rate)
    ]
    return 0.2 * np.sin(2 * np.pi * pitches.cumsum() / rate) + 0.01 * rng.standard_normal(len(pitches))


def syllables(seconds, seed=0):
    """A melody that swells and fades as speech does."""
    loudness = np.random.default_rng(seed).random(int(seconds * 8) + 2) ** 2
    audio = melody(seconds, seed)
    return 3 * audio * np.interp(np.arange(len(audio)) / 2000, np.arange(len(loudness)), loudness)


def telephone(audio):
    """300 to 3,400 Hz at 8 kHz, through a filter that turns the phase as an analogue one does."""
    frequencies = np.fft.rfftfreq(len(audio), 1 / 16_000)
    response = (1j * frequencies / (300 + 1j * frequencies)) ** 4 * (frequencies < 3400)
    return np.fft.irfft(np.fft.rfft(audio) * response, len(audio))[::2]


def write_audio(path, audio, rate=16_000, **options):
    import soundfile  # Deferred: the GPU tests run without it.

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, **options)
    return path


def write_media(path, tracks, codec="aac", picture=False, default=0, rate=16_000, bits=64_000):
    """Each track is a list of (start in seconds, audio). The picture starts at 0."""
    import av  # Deferred, like soundfile.

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate, layout="mono", bit_rate=bits) for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default
        packets = []
        if picture:
            video = container.add_stream("flv" if path.suffix == ".flv" else "mpeg4", 5, width=16, height=16)
            for number in range(10):
                image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                image.pts = number
                packets += video.encode(image)
            packets += video.encode()
        for stream, track in zip(streams, tracks, strict=True):
            for start, audio in track:
                for first in range(0, len(audio), 1024):
                    samples = audio[None, first : first + 1024].astype(np.float32)
                    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
                    frame.sample_rate, frame.pts = rate, start * rate + first
                    packets += stream.encode(frame)
            packets += stream.encode()
        container.mux(packets)
    return path


def write_talks(folder, first_seed=0, sphere=(0, 1)):
    """Six transcribed clips of one length. Those in SPHERE get converted copies."""
    for number in range(6):
        suffix, options = ("sph", {"format": "NIST"}) if number in sphere else ("wav", {})
        write_audio(folder / f"talk{number}.{suffix}", melody(2.5, first_seed + number), **options)
        (folder / f"talk{number}.txt").write_text(["DO RE MI", "FA SOL", "LA TI DO"][number % 3])
    return folder


def write_cuts(folder, name, count, seconds=3, speakers=1, language=None, prefix=None):
    """Cuts whose ids begin with `prefix`. Their audio is never read."""
    prefix = prefix or f"{name}{language or ''}"
    with (folder / f"{name.replace('/', '_cuts_')}.jsonl").open("a") as file:
        for n in range(count):
            id, span = f"{prefix}-1-{n}", {"start": 0, "duration": seconds}
            said = span | {"text": "DO RE", "speaker": f"{prefix}{n % speakers}", "language": language}
            recording = {"id": id, "sources": [{"type": "file", "channels": [0], "source": f"{id}.wav"}]}
            cut = {"id": id, "type": "MonoCut", "channel": 0, "supervisions": [said], "recording": recording}
            print(json.dumps(cut | span), file=file)


def contents(folder):
    """Of the files that are not hidden, by relative path."""
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and "/." not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@contextmanager
def quota(size):
    """No file can grow beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def holding(lock, kind="LOCK_EX"):
    """Another process has this lock."""
    code = f"import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'a+'), fcntl.{kind}); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uSc", code, lock], **pipes) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def notes(manifest_dir, table="rejected"):
    """file name -> reason"""
    with (manifest_dir / f"{table}.tsv").open(newline="") as file:
        return {row["path"].rpartition("/")[2]: row["reason"] for row in csv.DictReader(file, delimiter="\t")}


def as_flags(values):
    return [
        word for name, value in values.items() if value is not None for word in (flag(name), spell(value))
    ]


def pretrain_flags(corpus, exp_dir, **changes):
    """A run of a few seconds. `None` leaves a flag out."""
    values = {"preset": "tiny", "manifest_dir": corpus / "manifests", "exp_dir": exp_dir, **micro(changes)}
    values |= {"precision": "fp32", "log_interval": 1, "tensorboard": False}
    scheduler = choose(changes | {"preset": "tiny"})["scheduler"]
    values["warmup_batches" if scheduler == "eden" else "warmup_updates"] = 5
    if changes.get("objective", "hubert") in ("hubert", "wavlm"):
        values["label_dir"] = corpus / "labels"
    return ["pretrain", *as_flags(values | changes)]


def finetune_flags(corpus, exp_dir, **changes):
    values = {
        "manifest_dir": corpus / "transcribed",
        "exp_dir": exp_dir,
        "max_duration": 21,
        "total_updates": 40,
    }
    values |= {"precision": "fp32", "log_interval": 1, "tensorboard": False}
    if "pretrained_dir" not in changes:
        values |= {"preset": "tiny", **micro(changes), "final_dim": None}
    return ["finetune", *as_flags(values | changes)]


def write_arpa(path, sentences):
    """A bigram model with absolute discounting."""
    pairs = Counter(pair for text in sentences for pair in pairwise(["<s>", *text.split(), "</s>"]))
    words, contexts, followers = Counter({"<unk>": 1, "<s>": 1}), Counter(), Counter()
    for (first, second), count in pairs.items():
        words[second] += count
        contexts[first] += count
        followers[first] += 1
    unigram = {word: count / words.total() for word, count in words.items()}
    spare = {word: 0.5 * followers[word] / contexts[word] if contexts[word] else 1 for word in words}
    lines = ["\\data\\", f"ngram 1={len(words)}", f"ngram 2={len(pairs)}", "", "\\1-grams:"]
    lines += [f"{np.log10(unigram[word]):.5f}\t{word}\t{np.log10(spare[word]):.5f}" for word in words]
    lines += ["", "\\2-grams:"]
    for (first, second), count in pairs.items():
        probability = (count - 0.5) / contexts[first] + spare[first] * unigram[second]
        lines.append(f"{np.log10(probability):.5f}\t{first} {second}")
    path.write_text("\n".join([*lines, "", "\\end\\", ""]))
    return path


def metrics(exp_dir, split):
    lines = map(json.loads, (exp_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def stored(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(first, second):
    for key in ("model", "model_avg"):
        torch.testing.assert_close(stored(first)[key], stored(second)[key], rtol=0, atol=0)

"""--causal 1: dynamic chunks in training, and the stream of features."""

import numpy as np
import pytest
import torch
from kit import CAUSAL, FIRST_PASS, assert_near, make_objective, syllables

from earful.errors import UserError
from earful.models.chunks import Chunks, StreamConfig
from earful.models.streaming import FeatureStream, chunks_for

VARIANTS = [{}, {"attention_positions": "relative-key", "max_left_offset": 6}, {"frame_rate": 25}]
AUDIO = torch.from_numpy(syllables(1.9)).float()


def backbone_for(chunks, **changes):
    """In training mode and without dropout, so its pass is the one under that chunk mask."""
    sizes = {"chunk_size": [chunks.size], "left_context_frames": [chunks.left]}
    backbone = make_objective(**CAUSAL, **sizes, **changes).backbone
    for weight in backbone.encoder.parameters():  # Attention would be nearly uniform otherwise.
        weight.data += 0.2 * torch.randn_like(weight)
    return backbone


def one_pass(backbone, audio, lengths=None):
    return backbone.encode(backbone.embed(audio, FIRST_PASS, lengths), FIRST_PASS)


def streamed(backbone, chunks, pieces):
    stream = FeatureStream(backbone, chunks)
    return torch.cat([*map(stream.feed, pieces), stream.feed(torch.zeros(0), is_last=True)])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunks", [Chunks(16, 32), Chunks(4, 6), Chunks(8, 0), Chunks(2, 200)])
def test_any_split_gives_the_pass_of_training(variant, chunks):
    backbone = backbone_for(chunks, **variant)
    expected = one_pass(backbone, AUDIO[None])[0]
    rng = np.random.default_rng(0)
    for ends in ([], [0, 1, 50, 239], sorted(rng.integers(len(AUDIO), size=40))):
        output = streamed(backbone.eval(), chunks, AUDIO.tensor_split(list(ends)))
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
    assert (one_pass(backbone, AUDIO[None])[0] - expected).abs().max() > 0.01, (
        "evaluation sees the whole clip"
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_later_audio_changes_nothing_earlier(variant):
    backbone = backbone_for(Chunks(16, 32), **variant)
    heard = 32 * 320 + 120  # Two chunks, and the rest of their last window.
    changed = torch.cat([AUDIO[:heard], 5 * torch.randn(len(AUDIO) - heard)])
    before, after = one_pass(backbone, torch.stack([AUDIO, changed]))
    frames = 32 // backbone.frontend.stride
    assert torch.equal(before[:frames], after[:frames])
    assert not torch.allclose(before[frames], after[frames], atol=1e-3)


def test_a_chunk_comes_out_as_soon_as_it_is_heard_and_memory_stays_constant():
    stream = FeatureStream(backbone_for(Chunks(16, 32)).eval(), Chunks(16, 32))
    assert len(stream.feed(torch.randn(16 * 320 + 239))) == 0
    assert len(stream.feed(torch.randn(1))) == 16

    def held():
        caches = [cache.frames for layer in stream._caches for cache in layer]
        return sum(tensor.untyped_storage().nbytes() for tensor in [stream._audio, *caches])

    sizes = set()
    for _ in range(20):
        assert len(stream.feed(torch.randn(16 * 320))) == 16
        sizes.add(held())
    assert len(sizes) == 1


def test_padding_changes_nothing_and_gives_finite_gradients():
    backbone = backbone_for(Chunks(4, 4))
    audio = torch.stack([AUDIO, AUDIO])
    output = one_pass(backbone, audio, torch.tensor([len(AUDIO), 7000]))
    alone = one_pass(backbone, AUDIO[None, :7000])[0]
    assert_near(output[1, : len(alone)], alone)
    output.square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in backbone.encoder.parameters())


def test_training_draws_every_size_and_the_whole_clip():
    backbone = make_objective(**CAUSAL, chunk_size=[4, -1], left_context_frames=[8, -1]).backbone
    outputs = {one_pass(backbone, AUDIO[None, :8000]).sum().item() for _ in range(30)}
    assert len(outputs) == 3
    whole = one_pass(backbone.eval(), AUDIO[None, :8000]).sum().item()
    assert any(output == pytest.approx(whole, abs=1e-4) for output in outputs)


def test_chunks_are_the_smallest_of_training_unless_others_are_asked_for():
    backbone = make_objective(**CAUSAL, chunk_size=[-1, 24, 8], left_context_frames=[-1]).backbone
    assert chunks_for(backbone, StreamConfig()) == (8, 64)
    assert chunks_for(backbone, StreamConfig(24)) == (24, 72)
    assert chunks_for(backbone, StreamConfig(4, 0)) == (4, 0)
    with pytest.raises(UserError, match="This Transformer cannot stream"):
        chunks_for(make_objective().backbone, StreamConfig())
    with pytest.raises(UserError, match="--chunk-size must be even, not 5"):
        chunks_for(make_objective(**CAUSAL, frame_rate=25).backbone, StreamConfig(5))

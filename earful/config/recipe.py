"""The flags that the stages of run.sh and prepare.sh add to a preset. local/plan.py hands them over.

Conditions may name the preset, the encoder, the front end and run.sh's --objective, by default hubert.
"""

from earful.defaults import Default, when

FIRST_ITERATION = "the first iteration's last.pt"
_SCHEDULE = ("base_lr", "optimizer", "scheduler")  # With another one, --total-updates may have no effect.
# Bytes that all stages take on LibriSpeech's 960 h. docs/recipe.md has the sum.
LIBRISPEECH_DATA = 65e9
LIBRISPEECH_RUNS = {"base": 85e9, "large": 280e9}


def _tiny_length(updates: int) -> Default:
    """The sample only has to show that each stage learns, so it gets less than the preset's length."""
    return when("tiny transformer", total_updates=updates).unless_typed(*_SCHEDULE, "warmup_updates")


STAGES: dict[str, tuple[Default, ...]] = {
    # A small model cannot make up for poor labels. Larger ones get the published kind.
    "mfcc": (when("small", normalize_features=True).unless_typed("from_fairseq", "checkpoint"),),
    "iteration1": (
        _tiny_length(500),
        when("base|large transformer", total_updates=250_000).unless_typed(*_SCHEDULE),  # As published.
    ),
    # Without an --objective it is a side show, which nothing builds on.
    "label_free": (_tiny_length(300).only("hubert"),),
    "zipformer": (when("tiny", max_updates=200).unless_typed(*_SCHEDULE, "num_epochs"),),
    "relabel": (
        when("tiny|small", num_clusters=100),
        when("base|large", num_clusters=500),
        when("small zipformer fbank", layer=-1, normalize_features=True),  # See docs/results.md.
    ),
    "iteration2": (
        _tiny_length(500),
        when("small zipformer fbank", init_from=FIRST_ITERATION),
        # It has new labels to learn on the same audio, and so takes the rate of a run from scratch.
        when("small zipformer fbank", base_lr=0.045).unless_typed(*_SCHEDULE, "lr"),
    ),
    "finetune": (_tiny_length(2000),),
}

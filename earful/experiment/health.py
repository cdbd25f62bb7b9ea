"""Health."""

from collections.abc import Sequence

from earful.io.json_lines import Line

_CLEAR_LEAD = 0.2  # Of the trivial accuracy. A constant guess comes this close to it by chance.
_ONLY_BLANKS = 0.99
_FEWEST_CODES = 0.1
UNUSABLE = ("trivial", "collapsed", "non-finite", "blanks")  # With one of these, that is the run's status.


def shortfalls(metrics: Sequence[Line]) -> dict[str, str]:
    """A warning with a remedy, by what is amiss. It judges by validation, if there is any."""
    trained = [line for line in metrics if line["split"] == "train"]
    lines = [line for line in metrics if line["split"] == "valid"] or trained
    found = {}
    if lines and lines[-1].get("loss", 0) is None:
        found["non-finite"] = (
            "The last loss is not finite. Do not build on it. Train again with a lower learning rate."
        )
    if trained and trained[-1].get("collapsed"):
        found["collapsed"] = (
            "The model ends collapsed: its outputs hardly depend on the audio. Do not build on it. If the "
            "run was short, train for more updates; otherwise lower the learning rate."
        )
    lines = [{name: value for name, value in line.items() if value is not None} for line in lines]
    last = lines[-1] if lines else {}
    pairs = [
        (line["accuracy"], line["trivial_accuracy"])
        for line in lines
        if line.keys() >= {"accuracy", "trivial_accuracy"}
    ]
    if pairs and all(
        accuracy - trivial <= _CLEAR_LEAD * min(trivial, 1 - trivial) for accuracy, trivial in pairs
    ):
        found["trivial"] = (
            "The model never clearly beat the trivial accuracy: it ends at {:.1%}, where guessing gives "
            "{:.1%}. Do not build on it. If the run was short, train for more updates; otherwise lower the "
            "learning rate, and check the audio and any labels."
        ).format(*pairs[-1])
    if last.get("blank_share", 0) >= _ONLY_BLANKS and last.get("cer", 0) > 0.9:
        found["blanks"] = (
            f"The recogniser still emits only blanks ({last['blank_share']:.1%} of frames), so it writes "
            "next to nothing. Every recogniser begins so: train for more updates, with fewer masks "
            "(--mask-prob 0) or another learning rate, or start from a pretrained model."
        )
    if (used := last.get("code_perplexity", 0)) < _FEWEST_CODES * (size := last.get("codebook_size", 0)):
        if "loss_diversity" in last:
            remedy = "Train again with a lower learning rate, or raise --diversity-weight."
        elif "teacher_decay" in last:
            remedy = "Train again with a lower learning rate, a slower teacher, or larger updates."
        else:
            remedy = (
                "They are fixed, so training is not at fault. Check the audio for much silence, or draw more "
                "targets with --num-codebooks."
            )
        found["codes"] = (
            f"It uses about {used:.0f} of {size:.0f} codes, which flatters its accuracy. {remedy}"
        )
    return found

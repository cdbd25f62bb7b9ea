from earful.cli.flags import Parser
from earful.labeling.label import LabelConfig, label


def run(arguments: list[str]) -> None:
    parser = Parser(
        "label",
        "Cluster MFCC frames with k-means, and store each cut's labels. Where --label-dir already has "
        "labels, their settings are the defaults.",
    )
    parser.add_settings([LabelConfig], LabelConfig().to_values())
    label(parser.given(arguments))

from earful.cli.flags import Parser
from earful.labeling.label import LabelConfig, label


def run(arguments: list[str]) -> None:
    parser = Parser("label", "Cluster MFCC frames with k-means, and store each cut's labels.")
    parser.add_settings([LabelConfig], LabelConfig().to_values())
    label(LabelConfig.from_values(parser.given(arguments)))

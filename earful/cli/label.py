from earful.cli.flags import Parser
from earful.data.balance import BalanceConfig
from earful.inference import InferenceConfig
from earful.labeling.label import LabelConfig, label
from earful.runtime.launch import outer_world_size, silence_other_ranks


def run(arguments: list[str]) -> None:
    parser = Parser(
        "label",
        "Cluster MFCC frames, or a model's, with k-means and store each cut's labels. The same command again "
        "resumes. Where --label-dir already has such labels, their settings are the defaults.",
    )
    parser.add_settings([LabelConfig, BalanceConfig, InferenceConfig])
    silence_other_ranks()
    given = parser.given(arguments)
    given |= outer_world_size(given.get("world_size"))
    label(LabelConfig.from_flags(given), InferenceConfig.from_flags(given), BalanceConfig.from_flags(given))

from earful.cli.flags import Parser
from earful.decoding.transcriber import SearchConfig
from earful.inference import InferenceConfig
from earful.tasks.average import WeightsConfig
from earful.tasks.decode import DecodeConfig, decode


def run(arguments: list[str]) -> None:
    parser = Parser("decode", "Transcribe a manifest; write hypotheses, aligned errors and scores.json.")
    parser.add_settings([WeightsConfig, DecodeConfig, SearchConfig, InferenceConfig])
    given = parser.given(arguments)
    decode(
        DecodeConfig.from_flags(given),
        WeightsConfig.from_flags(given),
        SearchConfig.from_flags(given),
        InferenceConfig.from_flags(given),
    )

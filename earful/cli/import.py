from pathlib import Path

from earful.cli.flags import Parser
from earful.interop.sources import ImportConfig, import_model


def run(arguments: list[str]) -> None:
    parser = Parser("import", "Turn another toolkit's model, such as w2v-BERT 2.0 or MMS, into a checkpoint.")
    parser.add_argument(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a hub name, a transformers folder, a fairseq or icefall file",
    )
    parser.add_argument("out", type=Path, metavar="OUT.pt")
    parser.add_settings([ImportConfig])
    given = parser.given(arguments)
    import_model(given["source"], given["out"], ImportConfig.from_flags(given))

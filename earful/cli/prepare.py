from earful.cli.flags import Parser
from earful.prepare.prepare import PrepareConfig, prepare


def run(arguments: list[str]) -> None:
    parser = Parser("prepare", "Decode every file of a corpus once, and write lhotse cut manifests.")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="sample, mini-librispeech, librispeech, a folder, a Kaldi data directory, or a list file",
    )
    parser.add_settings([PrepareConfig])
    given = parser.given(arguments)
    prepare(given["sources"], PrepareConfig.from_flags(given))

from pathlib import Path

from earful.cli.flags import Parser


def run(arguments: list[str]) -> None:
    parser = Parser("prepare", "Decode every file of a corpus once, and write lhotse cut manifests.")
    parser.add_argument("source", metavar="SOURCE", help="sample, mini-librispeech, librispeech, or a folder")
    parser.add_argument(
        "--manifest-dir", type=Path, metavar="PATH", default="data/manifests", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--download-dir",
        type=Path,
        metavar="PATH",
        help="for archives and their audio (default: MANIFEST_DIR/download)",
    )
    parser.add_argument("--mirror", metavar="URL", help="in place of https://www.openslr.org/resources")
    given = parser.given(arguments)

    from earful.corpora.prepare import prepare

    prepare(**given)

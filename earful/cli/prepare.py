from earful.cli.flags import Parser, with_bare_switch
from earful.prepare.config import PrepareConfig
from earful.prepare.prepare import prepare
from earful.runtime.launch import outer_world_size, silence_other_ranks


def run(arguments: list[str]) -> None:
    silence_other_ranks()
    parser = Parser("prepare", "Decode every file of a corpus once, and write lhotse cut manifests.")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="sample, mini-librispeech, librispeech, a folder, a Kaldi data directory, a list file, or a "
        "pattern of tar, Shar or Parquet shards",
    )
    parser.add_settings([PrepareConfig])
    given = parser.given(with_bare_switch(arguments, "--pack"))
    given |= outer_world_size(given.get("world_size"))
    prepare(given["sources"], PrepareConfig.from_flags(given))

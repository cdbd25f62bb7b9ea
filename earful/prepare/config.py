"""The flags of `earful prepare`."""

from dataclasses import dataclass
from pathlib import Path

from earful.data.split_rule import ANSWERS, parse_answers
from earful.errors import UserError
from earful.prepare.copies import PACKS
from earful.prepare.download import DEFAULT_MIRROR
from earful.settings import Settings, setting


@dataclass(frozen=True)
class PrepareConfig(Settings):
    """Preparing"""

    manifest_dir: Path = setting(Path("data/manifests"), "where the manifests go")
    audio_root: Path | None = setting(None, "where a list's relative paths start; none: found near the list")
    encoding: str = setting("utf-8", "of all text files without a byte order mark, as in cp1250")
    split: tuple[str, ...] = setting(
        (),
        f"NAME={'|'.join(ANSWERS)}: the split of a folder, list, shard or value in a column of splits",
        parse=lambda text: [text],  # A name may hold a comma.
        repeatable=True,
    )
    transcript: tuple[str, ...] = setting(
        (),
        "where a recording has several: the tier, language or suffix to read, as in words, en or srt",
        parse=lambda text: [text],
        repeatable=True,
    )
    allow_commands: bool = setting(False, "run the shell commands in a wav.scp or a manifest")
    min_usable: float = setting(0.2, "fail if a smaller share of a source is usable", at_least=0, at_most=1)
    keep_non_speech: bool | None = setting(
        None,
        "1: long recordings keep their music and noise; 0: only their speech, however little that is; "
        "none: as the last time, or else their speech, if that is a third of the corpus",
    )
    pack: bool | None = setting(
        None,
        f"copy all audio into plain tar shards, in MANIFEST_DIR/{PACKS}; none: as the last time, or else 0",
    )
    keep_repeats: bool | None = setting(
        None,
        "1: keep training audio that repeats other training audio; 0: keep it once, also among cuts that "
        "were prepared earlier; none: keep new audio once, unless the corpus was last given 1",
    )
    world_size: int = setting(1, "processes to share the work; torchrun and srun set it", at_least=1)
    num_workers: int | None = setting(
        None, "threads per process that decode; none: one per core, up to 16", at_least=1
    )
    download_dir: Path | None = setting(None, "for archives and their audio; none: MANIFEST_DIR/download")
    mirror: str | None = setting(None, f"a server in place of {DEFAULT_MIRROR}")
    moved: bool = setting(
        False, "the sources were prepared here before, from another place: refuse any other change"
    )

    def check(self) -> None:
        parse_answers(self.split)
        if self.audio_root and not self.audio_root.is_dir():
            raise UserError(f"--audio-root {self.audio_root} is not a folder. Check the path.")

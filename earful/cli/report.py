from pathlib import Path

from earful.cli.flags import Parser
from earful.errors import UserError
from earful.report.page import write_report
from earful.report.run import is_run


def run(arguments: list[str]) -> None:
    parser = Parser(
        "report",
        "Write one HTML page with the curves, results and health of runs, or with a corpus's contents.",
    )
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a run, a folder of runs, or one of manifests"
    )
    parser.add_argument("--out", type=Path, metavar="PATH", help="(default: report.html in the first FOLDER)")
    given = parser.given(arguments)
    folders = given["folders"]
    corpora = [folder for folder in folders if _manifests(folder)]
    if not corpora:
        write_report(**given)
    elif len(folders) > 1:
        raise UserError(f"{corpora[0]} holds manifests, which get a page of their own. Name it alone.")
    else:
        from earful.report.corpus_page import write_corpus_report  # Deferred: runs need no audio.

        write_corpus_report(_manifests(folders[0]), given.get("out"))


def _manifests(folder: Path) -> list[Path]:
    """Also those that other tools have named, as in cuts_train.jsonl.gz. A folder with runs has none."""
    if any(map(is_run, [folder, *folder.glob("*/")])):
        return []
    endings = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
    named = (path for path in sorted(folder.glob("[!.]*")) if "cuts" in path.name.lower())
    return [path for path in named if path.name.endswith(endings) and ".prepared." not in path.name]

from pathlib import Path

from earful.cli.flags import Parser
from earful.report.page import write_report


def run(arguments: list[str]) -> None:
    parser = Parser("report", "Write one HTML page with the curves, results and health of runs.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="EXP_DIR", help="a run, or a folder of runs")
    parser.add_argument(
        "--out", type=Path, metavar="PATH", help="(default: report.html in the first EXP_DIR)"
    )
    write_report(**parser.given(arguments))

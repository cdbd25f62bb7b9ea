"""`earful report`: the page."""

import logging
import time
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from earful.experiment.health import Verdict, judge
from earful.experiment.metrics import by_group
from earful.experiment.quality import MEASURES, with_margin
from earful.experiment.scores import describe_rule, wer_without_lm
from earful.io.ownership import OwnFiles
from earful.migrations.ownership import is_report
from earful.report.chart import Curve, chart
from earful.report.differences import differences, read_settings
from earful.report.markup import document, html_table, without_folders
from earful.report.run import ELSEWHERE, Run, find_runs

logger = logging.getLogger(__name__)

_COLOURS = 8  # In page.css
_SIGNS = {"good": "✓ good", "watch": "! watch", "bad": "✗ bad"}
# title -> (metrics, options of the chart)
_CHARTS: dict[str, tuple[Sequence[str], dict[str, bool]]] = {
    "Loss, in nats per target": (["loss"], {"zoom": True}),
    "Accuracy": (["accuracy"], {"percent": True}),
    "Share of the targets' variance that is explained": (["explained_variance"], {"percent": True}),
    "Deviation of targets and predictions": (["target_deviation", "prediction_deviation"], {}),
    "Word error rate": (["wer"], {"percent": True}),
    "Perplexity of codes or predictions": (["code_perplexity", "prediction_perplexity"], {}),
    "Gradient norm": (["grad_norm"], {"logarithmic": True}),
    "fp16 loss scale": (["loss_scale"], {"logarithmic": True}),
    "Learning rate": (["lr"], {"logarithmic": True}),
    "Throughput, in audio seconds per second": (["audio_seconds_per_second"], {}),
    "Time spent waiting for data": (["data_wait"], {"percent": True}),
}


def write_report(folders: list[Path], out: Path | None = None) -> None:
    runs = find_runs(folders)
    out = out or folders[0] / "report.html"
    files = OwnFiles(out.parent, "--out", unlisted=is_report)
    files.refuse_foreign([out.name])
    runs.sort(key=lambda run: run.status == ELSEWHERE)  # So a run has one number, and one colour, throughout.
    trained = [run for run in runs if run.status != ELSEWHERE]
    verdicts = [judge(run) for run in trained]
    parts = [
        f"<p class=note>As of {time.strftime('%Y-%m-%d %H:%M %Z')}.</p>",
        _differences(trained),
        _overview(trained, verdicts),
        _recognition(runs),
        _groups(runs),
        _quality(runs),
        _curves(trained),
        "<h2>Health</h2><div class=panels>",
        *(_health(number, run, verdicts[number]) for number, run in enumerate(trained)),
        "</div>",
    ]
    files.write({out.name: document("Earful report", parts)})
    logger.info("Report: %s", out)


def _name(number: int, run: Run) -> str:
    return f'<span class="name colour{number % _COLOURS}">{escape(run.name)}</span>'


def _sign(grade: str) -> str:
    return f'<span class="sign {grade}">{_SIGNS[grade]}</span>'


def _differences(runs: list[Run]) -> str:
    if len(runs) < 2:
        return ""
    settings = [read_settings(run.folder) for run in runs]
    rows = [
        [f"<code>{escape(flag)}</code>", *(f"<span class=text>{escape(cell)}</span>" for cell in cells)]
        for flag, cells in differences(settings).items()
    ]
    notes = []
    if any("<span class=text></span>" in row for row in rows):
        notes.append("An empty cell means that the run has no such setting.")
    if not rows and len(runs) - settings.count(None) > 1:
        notes.append("None of the settings that these runs share differs.")
    if unknown := [run.name for run, own in zip(runs, settings, strict=True) if own is None]:
        notes.append(f"The settings of {escape(', '.join(unknown))} are not known.")
    table = (
        html_table(["Setting", *(_name(number, run) for number, run in enumerate(runs))], rows)
        if rows
        else ""
    )
    section = f"<h2>Settings that differ</h2><p class=note>{' '.join(notes)}</p>{table}"
    return f"<section id=settings>{section}</section><h2>Runs</h2>"


def _overview(runs: list[Run], verdicts: list[list[Verdict]]) -> str:
    rows = []
    for number, run in enumerate(runs):
        worst = max((verdict.grade for verdict in verdicts[number]), key=list(_SIGNS).index)
        best = run.best_checkpoint()
        choice = (
            f"<code>{escape(best[0].name)}</code> <span class=note>{best[1]}</span>" if best else "none yet"
        )
        health = f'<a href="#health{number}">{_sign(worst)}</a>'
        rows.append([_name(number, run), escape(run.status), f"{run.updates:,}", health, choice])
    table = html_table(["Run", "State", "Updates", "Health", "Best checkpoint"], rows)
    manifests = (name for run in runs for start in run.every("started") for name in start["manifests"])
    if any(str(name).startswith("sample_cuts_") for name in manifests):
        table += (
            "<p class=note>The bundled sample is synthetic speech: it only shows that the recipe runs.</p>"
        )
    return table


def _recognition(runs: list[Run]) -> str:
    rows = [
        [
            _name(number, run),
            escape(name),
            f"{scores['update']:,}" if isinstance(scores.get("update"), int) else "unknown",
            f"{scores['wer']:.2%}" + (" *" if run.caveats(name) else ""),
            "" if (greedy := wer_without_lm(scores)) is None else f"{greedy:.2%}",
            f"{scores['cer']:.2%}",
            f"{scores['errors']:,} in {scores['words']:,}",
            escape(describe_rule(scores)),
            f"<span class=text>{escape('; '.join(run.caveats(name)))}</span>",
        ]
        for number, run in enumerate(runs)
        for name, scores in run.scores.items()
    ]
    header = [
        "Run",
        "Decoding",
        "Update",
        "WER",
        "Without LM",
        "CER",
        "Word errors",
        "Scoring rule",
        "* Caveats",
    ]
    return "<h2>Recognition</h2>" + html_table(header, rows) if rows else ""


def _groups(runs: list[Run]) -> str:
    formats = {"loss": ".3f", "accuracy": ".1%", "wer": ".1%", "cer": ".1%"}
    rows = [
        [
            _name(number, run),
            escape(group),
            *("" if own.get(name) is None else format(own[name], form) for name, form in formats.items()),
        ]
        for number, run in enumerate(runs)
        for group, own in by_group(run.latest_line("valid")).items()
    ]
    table = html_table(["Run", "Group", "Loss", "Accuracy", "WER", "CER"], rows)
    return f"<h2>Corpora and languages</h2><p class=note>At the latest validation.</p>{table}" if rows else ""


def _quality(runs: list[Run]) -> str:
    """Losses do not compare between objectives, and the probes do."""
    probed = {number: run for number, run in enumerate(runs) if run.layers}
    if not probed:
        return ""
    layers = [layer for run in probed.values() for layer in run.layers]
    names = [name for name in MEASURES if any(name in layer for layer in layers)]
    by_sample: dict[object, dict[int, Run]] = {}
    for number, run in probed.items():
        sample = run.probe["sample"].get("identity") if run.probe else number
        by_sample.setdefault(sample, {})[number] = run
    rows = [row for group in by_sample.values() for row in _probe_rows(group, names)]
    table = html_table(["Run", "Layer", *(MEASURES[name].title for name in names)], rows)
    charts = "".join(figure for name in names for figure in _probe_charts(probed, name))
    note = (
        "Each run's best layer, with half the 95% interval. The charts by update follow the best layer too."
    )
    if len(by_sample) > 1:
        note += " These runs may have been probed on different cuts, and then do not compare."
    section = f"<h2>Frozen encoders</h2><p class=note>{note}</p>{table}<div class=charts>{charts}</div>"
    return f"<section id=quality>{section}</section>"


def _probe_rows(runs: dict[int, Run], names: list[str]) -> Iterator[list[str]]:
    """The runs were probed on one sample, so they share the row of its filter banks."""
    for number, run in runs.items():
        label = _name(number, run)
        updates = (run.probe or {}).get("updates")
        if isinstance(updates, int) and updates != run.updates and run.status != ELSEWHERE:
            label += f" <span class=note>at update {updates:,}</span>"
        layer = run.best_layer or run.layers[-1]
        place = f"{layer['layer']}" if run.best_layer else f"{layer['layer']}, the last"
        yield [label, place, *(with_margin(layer, name) for name in names)]
    if run.probe:
        cells = (with_margin(run.probe["baseline"], name) for name in names)
        yield ["<span class=note>filter banks</span>", "", *cells]


def _probe_charts(runs: dict[int, Run], name: str) -> Iterator[str]:
    by_layer = {
        number: [(layer["layer"], layer[name]) for layer in run.layers if name in layer]
        for number, run in runs.items()
    }
    by_update = {number: run.series("probe", name) for number, run in runs.items()}
    for along, points in (("layer", by_layer), ("update", by_update)):
        curves = [Curve(runs[n].name, f"run{n} colour{n % _COLOURS} valid", points[n]) for n in runs]
        if drawing := chart(curves, along, percent=MEASURES[name].is_share):
            yield f"<figure><figcaption>{MEASURES[name].title}, by {along}</figcaption>{drawing}</figure>"


def _curves(runs: list[Run]) -> str:
    """A tick box hides its run by CSS alone."""
    boxes = "".join(
        f'<label><input type=checkbox id="show{number}" checked>{_name(number, run)}</label>'
        f"<style>body:has(#show{number}:not(:checked)) .run{number} {{ display: none }}</style>"
        for number, run in enumerate(runs)
    )
    charts = []
    for title, (names, options) in _CHARTS.items():
        curves = [
            Curve(
                f"{run.name}, {split}",
                f"run{number} colour{number % _COLOURS} {split}",
                run.series(split, name),
            )
            for split in ("train", "valid")
            for number, run in enumerate(runs)
            for name in names
        ]
        if drawing := chart(curves, "update", **options):
            charts.append(f"<figure><figcaption>{title}</figcaption>{drawing}</figure>")
    note = (
        "By update. Thin lines are training, and thick ones validation. The loss axis leaves out each run's "
        "steep start, and training losses far below validation's. "
        "Losses compare only between runs with the same objective and labels."
    )
    heading = f"<h2>Curves</h2><p class=note>{note}</p><div class=legend>{boxes}</div>"
    return f"{heading}<div class=charts>{''.join(charts)}</div>"


def _health(number: int, run: Run, verdicts: list[Verdict]) -> str:
    rows = (
        [verdict.check, _sign(verdict.grade), f"<span class=text>{without_folders(verdict.text)}</span>"]
        for verdict in verdicts
    )
    return f'<section id="health{number}"><h3>{_name(number, run)}</h3>{html_table([], rows)}</section>'

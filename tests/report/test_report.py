import html
import json
import re
import shutil
import sys
from subprocess import PIPE, Popen

import pytest
from kit import ROOT, metrics, stored

from earful.experiment.health import judge
from earful.io.json_lines import append_line
from earful.report.chart import Curve, chart
from earful.report.run import find_runs
from local.summarize import summarize


def grades(folder):
    return {verdict.check: verdict.grade for verdict in judge(*find_runs([folder]))}


def write_run(folder, status="running", events=(), **late):
    """40 healthy lines, of which the last 10 take the metrics in `late`, and half a line."""
    healthy = {
        "loss": 3,
        "accuracy": 0.3,
        "trivial_accuracy": 0.05,
        "grad_norm": 1,
        "lr": 1e-3,
        "collapsed": 0,
    }
    healthy |= {"skipped": 0, "data_wait": 0.01, "loss_scale": 1024, "code_perplexity": 90}
    lines = [
        {"split": split, "update": update, "epoch": 1, **healthy, **(late if update > 30 else {})}
        for update in range(1, 41)
        for split in ("train", "valid")
    ]
    folder.mkdir(exist_ok=True)
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines) + '{"split": "tr'
    )
    (folder / "status").write_text(status)
    for event in events:
        append_line(folder / "events.jsonl", {"format_version": 1, **event})
    return folder


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ({}, {}),
        ({"loss": None, "grad_norm": None}, {"Numerics": "bad"}),
        ({"accuracy": 0.06}, {"Learning": "watch"}),
        ({"loss": 4}, {"Validation": "watch"}),
        ({"loss": 0.01, "collapsed": 1}, {"Collapse": "bad"}),
        ({"code_perplexity": 9, "codebook_size": 128, "targets": 500}, {"Codebook": "watch"}),
        ({"loss_scale": 1}, {"Numerics": "bad"}),
        ({"skipped": 30}, {"Numerics": "watch"}),
        ({"grad_norm": 50}, {"Gradient": "watch"}),
        ({"data_wait": 0.4}, {"Data": "watch"}),
    ],
)
def test_each_symptom_gets_its_own_verdict(cli, tmp_path, late, expected):
    assert {
        check: grade for check, grade in grades(write_run(tmp_path, **late)).items() if grade != "good"
    } == expected
    assert str(tmp_path / "report.html") in cli("report", tmp_path).out


def test_real_runs_with_their_best_checkpoints(cli, train, finetune, corpus, tmp_path):
    train(tmp_path / "pre", num_epochs=3)
    finetune(tmp_path / "fine", num_epochs=2)
    cli("decode", "--exp-dir", tmp_path / "fine", "--cuts", corpus / "transcribed/audio_cuts_train.jsonl.gz")
    train(tmp_path / "failed", lr=1e30, clip_norm=0, max_nonfinite=1, fails=True)
    for log in tmp_path.glob("*/log"):  # Nothing depends on their sentences.
        shutil.rmtree(log)
    cli("report", tmp_path, "--out", tmp_path / "all.html")
    page = (tmp_path / "all.html").read_text()
    assert all(part in page for part in ("train-ctc-greedy_search", "were non-finite", "Word error rate"))
    assert str(tmp_path) not in page and "earful-1" in page and "it is of update" not in page
    assert grades(tmp_path / "failed")["State"] == grades(tmp_path / "failed")["Numerics"] == "bad"
    for name, figure in (("pre", "loss"), ("fine", "wer")):
        path, _ = find_runs([tmp_path / name])[0].best_checkpoint()
        by_update = {line["update"]: line[figure] for line in metrics(tmp_path / name, "valid")}
        assert by_update[stored(path)["progress"]["updates"]] == min(by_update.values())
    assert str(corpus) in cli("report", corpus, fails=True).err
    assert path.name in cli("report", tmp_path, "--out", path, fails=True).err


@pytest.mark.parametrize("folder", ["v1/run-without-events", "v1/run"])
def test_stored_folders_give_their_report(cli, tmp_path, folder):
    """Both lost a file of the sample, and then diverged."""
    cli("report", ROOT / "tests/stored" / folder, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for part in (
        "synthetic speech",
        "1 cuts could not be read",
        "were non-finite",
    ):
        assert part in page
    assert find_runs([ROOT / "tests/stored" / folder])[0].since_start("diverged")


def test_a_run_from_before_the_events_keeps_its_past_when_it_is_resumed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1/run-without-events", tmp_path / "run")
    write_run(folder, "finished", [{"event": "started", "log": "log-train-later", "manifests": []}])
    assert {check for check, grade in grades(folder).items() if grade != "good"} == {"Data"}


@pytest.mark.parametrize(
    ("version", "caveats"),
    [
        ("v1", ["its update was not recorded", "tuned on the same cuts"]),
        ("v2", ["of update 4, and the run is at 40", "1 cuts of", "the language model has seen"]),
    ],
)
def test_a_wer_has_its_caveats_wherever_it_is_shown(tmp_path, capsys, version, caveats):
    (folder := write_run(tmp_path / "run") / "decode/dev").mkdir(parents=True)
    shutil.copy(ROOT / "tests/stored" / version / "scores.json", folder)
    summarize("corpus", tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "% *" in text and all(caveat in text for caveat in caveats)


def test_the_page_has_no_absolute_path(cli, tmp_path):
    message = f"Cannot read '{tmp_path}/My Secret/a.wav' or /home/secret/b.wav, at 3 MB/s. See docs/gpu.md."
    runs = [tmp_path / name / "run" for name in "ab"]
    for run in runs:
        run.parent.mkdir()
        write_run(run, "failed", [{"event": "failed", "message": message}]).joinpath("last.pt").touch()
    cli("report", *runs)
    page = html.unescape((runs[0] / "report.html").read_text())
    assert "Cannot read 'a.wav' or b.wav, at 3 MB/s. See docs/gpu.md." in page
    assert ">b/run<" in page and tmp_path.name not in page


def settings_table(page):
    """Each flag's cells, as a reader sees them."""
    section = page.partition("<section id=settings>")[2].partition("</table>")[0]
    rows = (row.split("<td>") for row in section.split("<tr><td>")[1:])
    cells = ([html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows)
    return {flag: values for flag, *values in cells}


def test_the_page_begins_with_the_settings_that_differ(cli, train, tmp_path):
    train(tmp_path / "a", max_updates=1, lr=1e-3)
    train(tmp_path / "b", max_updates=1, lr=2e-3, adam_betas="0.8,0.9")
    cli("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    table = settings_table(page)
    assert table.keys() == {"--lr", "--adam-betas"} and table["--lr"] == ["0.001", "0.002"]
    assert table["--adam-betas"][1] == "0.8,0.9" and page.index("--lr") < page.index("Best checkpoint")

    for config in tmp_path.glob("*/config.toml"):  # First one run has only its checkpoint, and then both.
        config.unlink()
        cli("report", tmp_path)
        assert settings_table((tmp_path / "report.html").read_text()) == table
    cli("report", tmp_path / "a")
    assert "id=settings" not in (tmp_path / "a/report.html").read_text()


def test_differing_settings_stay_text_and_have_no_absolute_path(cli, tmp_path):
    configs = {
        "a": 'manifest-dir = "/secret/cy/m"\nkeep-signs = "/<b>"\nmine = ["/secret/x"]\nlatent-vars = 8',
        "b": 'manifest-dir = "/secret/cs/m"\nkeep-signs = "none"\nmine = ["data/y"]',
        "damaged": "lr = ",
    }
    for name, config in configs.items():
        (write_run(tmp_path / name) / "config.toml").write_text(config)
    assert "damaged/config.toml" in cli("report", tmp_path).err
    page = (tmp_path / "report.html").read_text()
    assert settings_table(page) == {
        "--manifest-dir": ["m (path 1)", "m (path 2)", ""],
        "--keep-signs": ["/<b>", "none", ""],
        "--mine": ["x", "data/y", ""],
    }
    assert "secret" not in page and "<b>" not in page and "of damaged are not known" in page


@pytest.mark.parametrize(("floors", "least_gap"), [((2.0, 2.05), 40), ((2.0, 3.0, 900.0), 10)])
def test_the_loss_axis_shows_differences_late_in_a_run(cli, tmp_path, floors, least_gap):
    for name, floor in zip("abc", floors, strict=False):
        lines = [
            {"split": "train", "update": n, "epoch": 1, "loss": floor + 9 * 0.7**n} for n in range(1, 101)
        ]
        (write_run(tmp_path / name) / "metrics.jsonl").write_text(
            "".join(f"{json.dumps(x)}\n" for x in lines)
        )
    cli("report", tmp_path)
    loss_chart = (tmp_path / "report.html").read_text().partition("Loss, in nats")[2].partition("</svg>")[0]
    ends = [float(y) for y in re.findall(r',([-\d.]+)"><title>', loss_chart)]
    assert len(ends) == len(floors) and all(0 < y < 230 for y in ends)
    assert ends[0] - ends[1] > least_gap  # In pixels.


def test_a_training_loss_near_zero_does_not_flatten_the_validation_curves():
    overfitted = Curve("a", "train", [(n, 0.8**n) for n in range(1, 100)])
    validated = [Curve("b", "valid", [(1, 9.0), (99, end)]) for end in (2.0, 2.5)]
    ends = re.findall(r',([-\d.]+)"><title>b', chart([overfitted, *validated], zoom=True))
    assert float(ends[0]) - float(ends[1]) > 40  # In pixels.


def test_with_a_teacher_the_lowest_loss_is_not_called_the_best(tmp_path):
    write_run(tmp_path, teacher_decay=0.99, loss=4)
    for name in ("best-valid-loss.pt", "checkpoint-30.pt", "last.pt"):
        (tmp_path / name).touch()
    assert find_runs([tmp_path])[0].best_checkpoint()[0].name == "last.pt"
    assert "Validation" not in grades(tmp_path)


def test_a_model_that_was_only_measured_is_reported_and_hides_no_run(cli, tmp_path):
    stored_run = ROOT / "tests/stored/v1"
    shutil.copytree(stored_run / "run", tmp_path / "run")
    for folder in (tmp_path, tmp_path / "public"):
        (folder / "decode/dev").mkdir(parents=True)
        shutil.copy(stored_run / "scores.json", folder / "decode/dev")
    assert [run.name for run in find_runs([tmp_path])] == ["public", "run"]
    cli("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert ">public<" in page and page.count('<section id="health') == 1


def test_a_killed_run_is_told_from_a_live_one(tmp_path):
    hold = "import fcntl; f = open('.lock', 'a'); fcntl.flock(f, fcntl.LOCK_EX); print(flush=True); input()"
    with Popen([sys.executable, "-c", hold], cwd=write_run(tmp_path), stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        assert find_runs([tmp_path])[0].status == "running"
        holder.kill()
    assert find_runs([tmp_path])[0].status == "probably killed"


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    flat, spiked = ([(x, 1 + spike * (x == 54_321)) for x in range(100_000)] for spike in (0, 8))
    drawing = chart([Curve("", "", spiked)])
    assert len(drawing) < 10_000 and ",29.4 " in drawing and ",29.4 " not in chart([Curve("", "", flat)])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    markup = '<img src="x.png">'
    write_run(tmp_path / "healthy")
    write_run(tmp_path / markup, "failed", [{"event": "failed", "message": f"No file {markup}"}], collapsed=1)
    cli("report", tmp_path)
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert requests == [(tmp_path / "report.html").as_uri()]
        assert f"No file {markup}" in page.inner_text("#health0")
        curve = page.locator("path.run1").first
        assert curve.bounding_box()["width"] > 200
        page.uncheck("#show1")
        assert not curve.is_visible()
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

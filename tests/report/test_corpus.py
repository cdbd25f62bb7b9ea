"""The page of a corpus."""

import base64
import html
import io
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr
from kit import ROOT, melody, telephone, write_audio, write_cuts

from earful.audio.bandwidth import bandwidth
from earful.audio.reading import Clip, read_audio
from earful.prepare.ledger import Ledger, LeftOut
from earful.report.corpus import Draw, Excerpt

MARKUP = '<img src="x.png">'


def upsampled(audio):
    return soxr.resample(telephone(audio), 8000, 16_000)


def rows(page, section):
    """The first cell of each row -> the others."""
    body = re.search(rf"<section id={section} .*?</section>", page, re.S)[0]
    table = (row.partition("</table>")[0].split("<td>") for row in body.split("<tr><td>")[1:])
    cells = ([html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in table)
    return {first: rest for first, *rest in cells}


def clips(page, section):
    body = re.search(rf"<section id={section} .*?</section>", page, re.S)[0]
    return [soundfile.read(io.BytesIO(base64.b64decode(mp3)))[0] for mp3 in re.findall('base64,(.*?)"', body)]


@pytest.fixture
def talks(prepare, tmp_path):
    """A third of the audio is from a telephone, and a tone of 1 kHz was left out."""
    folder = tmp_path / "my talks"
    entries = [
        {"path": "a.wav", "speaker": MARKUP, "language": "cy", "split": "train", "text": f"{MARKUP} DO"},
        {"path": "b.wav", "speaker": "ben", "language": "en", "split": "train"},
        {"path": "c.wav", "speaker": "ben", "language": "en", "split": "test", "text": "RE"},
        {"path": "gone.wav", "split": "train"},
    ]
    for name, audio in (("a", melody(1.5)), ("b", upsampled(melody(1, 1))), ("c", melody(0.5, 2))):
        write_audio(folder / f"{name}.wav", audio)
    (folder / "talks.jsonl").write_text("\n".join(map(json.dumps, entries)))
    prepare(folder / "talks.jsonl")
    tone = np.sin(2 * np.pi * np.arange(16_000) / 16) / 4
    music = write_audio(tmp_path / "music.wav", np.concatenate([melody(1), tone]))
    (ledger,) = Ledger.all_in(tmp_path / "out")
    ledger.left_out = [LeftOut(str(music), -1, 16_000, 16_000, "it is music", "train")]
    ledger.save()
    return tmp_path / "out"


def test_the_page_counts_and_plays_what_was_kept_and_dropped(cli, talks, tmp_path):
    shutil.copy(manifest := next(talks.glob("*_cuts_train*")), talks / "again_cuts_train.jsonl.gz")
    cli("report", talks)
    page = (talks / "report.html").read_text()
    splits = rows(page, "splits")
    assert (
        splits["train"] == ["2.5 s", "83.3%", "2", "1.5 s", "", "2"] and splits[manifest.name][0] == "2.5 s"
    )
    assert splits["test"][-1] == "1, of whom 1 also in train"
    speakers = rows(page, "speakers")
    assert [speakers[name][1] for name in (MARKUP, "ben", "cy", "en")] == ["50.0%"] * 4
    assert [row[0] for row in rows(page, "bandwidth").values()] == ["33.3%", "0.0%", "66.7%"]
    dropped = rows(page, "dropped")
    assert dropped["it is music"] == ["1.0 s", "25.0%", "1"] and ["1", "gone.wav"] in dropped.values()
    (tone,) = clips(page, "dropped")
    assert np.abs(np.fft.rfft(tone)).argmax() * 16_000 / len(tone) == pytest.approx(1000, abs=5)
    assert len(clips(page, "kept")) == 3 and MARKUP not in page
    assert tmp_path.name not in page and "my talks" not in page


def test_the_share_of_speech_is_measured_and_the_rest_is_played(cli, prepare, tmp_path):
    speech = read_audio(str(ROOT / "earful/prepare/sample_data/slt.opus"), 0, 48_000)
    write_audio(tmp_path / "talks/a.wav", speech), write_audio(tmp_path / "talks/b.wav", melody(1))
    prepare(tmp_path / "talks")
    cli("report", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert 70 < float(rows(page, "speech")["In the cuts"][0].rstrip("%")) <= 75
    (tones,) = clips(page, "speech")
    assert len(tones) < 20_000


def test_other_tools_manifests_without_audio_or_with_damage(cli, tmp_path):
    write_cuts(tmp_path, "cuts_train", 600, speakers=300, prefix="/home/me/")
    write_cuts(tmp_path, "dev_cuts", 2, seconds=3600, prefix="C:\\Users\\me too\\")
    with (tmp_path / "dev_cuts.jsonl").open("a") as file:
        file.write('{"id": "mix", "type": "MixedCut"}\n{"id": ')
    out = tmp_path / "a/page.html"
    assert "line 4" in cli("report", tmp_path, "--out", out).err
    page = out.read_text()
    assert [rows(page, "splits")[name][0] for name in ("train", "dev")] == ["30.0 min", "2.0 h"]
    assert rows(page, "speakers")["289 more"][2] == "578" and len(page) < 30_000
    assert "cannot be read" in page and "1 cuts of dev_cuts.jsonl are not counted" in page
    assert not any(part in page for part in (tmp_path.name, "home", "Users"))
    assert "alone" in cli("report", tmp_path, tmp_path / "a", fails=True).err
    out.write_text("Mine")
    assert "not written by Earful" in cli("report", tmp_path, "--out", out, fails=True).err


def test_a_draw_is_bounded_and_weighs_cuts_by_their_duration():
    """One cut in ten is long, and those have half of the audio."""
    draw = Draw(400)
    for number in range(5000):
        draw.add(Excerpt(Clip("a.wav", 1000 if number % 10 else 9000), f"{number}"))
    drawn = draw.weighted()
    long = sum(weight for excerpt, weight in drawn if excerpt.clip.samples == 9000)
    assert len(drawn) == 400 and long == pytest.approx(4.5e6, rel=0.15)
    assert sum(weight for _, weight in drawn) == pytest.approx(9e6, rel=0.15)


@pytest.mark.parametrize("level", [1, 0.03])
def test_the_bandwidth_is_where_the_spectrum_ends(level):
    def measured(audio):
        return bandwidth(np.round(level * audio * 2**15) / 2**15)

    audio = melody(1)
    assert measured(audio) == 8000 and 3400 <= measured(upsampled(audio)) <= 4000
    assert 5000 <= measured(soxr.resample(soxr.resample(audio, 16_000, 11_025), 11_025, 16_000)) <= 5500
    assert measured(0 * audio) is measured(audio[:100]) is None


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_clips_play_in_a_browser(cli, talks):
    from playwright.sync_api import sync_playwright

    cli("report", talks)
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(address := (talks / "report.html").as_uri())
        assert f"{MARKUP} DO" in page.inner_text("#kept")
        page.evaluate("document.querySelector('#dropped audio').play()")
        page.wait_for_function("document.querySelector('#dropped audio').currentTime > 0.2")
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

import hashlib
import http.server
import shutil
import tarfile
import threading
from types import SimpleNamespace

import lhotse
import pytest
from kit import melody, notes, write_audio

from earful.prepare.sample import PACKED


def write_split(root, split, speaker, transcripts="{0}-1-0 HELLO THERE\n{0}-1-1 GOOD DAY\n"):
    for number in range(2):
        write_audio(root / f"{split}/{speaker}/1/{speaker}-1-{number}.flac", melody(1, number))
    (root / f"{split}/{speaker}/1/{speaker}-1.trans.txt").write_text(transcripts.format(speaker))


def texts(manifest):
    return {cut.id: cut.supervisions[0].text for cut in lhotse.load_manifest(manifest)}


@pytest.mark.parametrize("source", ["corpus", "corpus/LibriSpeech", "corpus/LibriSpeech/dev-clean"])
def test_any_subset_of_librispeech(cli, tmp_path, source):
    awkward = "\ufeff{0}-1-0 HELLO  THERE\r\n\r\n{0}-1-1 GOOD DAY\n{0}-1-2 GONE\n"
    write_split(tmp_path / "corpus/LibriSpeech", "dev-clean", 7, awkward)
    cli("prepare", tmp_path / source, "--manifest-dir", tmp_path)
    assert texts(tmp_path / "librispeech_cuts_dev-clean.jsonl.gz") == {
        "7-1-0": "HELLO THERE",
        "7-1-1": "GOOD DAY",
    }
    assert "without audio" in notes(tmp_path)["7-1-2.flac"]


def test_work_is_skipped_until_the_input_changes(cli, tmp_path):
    write_split(tmp_path / "corpus", "train-clean-5", 1)
    write_split(tmp_path / "corpus", "dev-clean", 2)
    command = ("prepare", tmp_path / "corpus", "--manifest-dir", tmp_path)
    cli(*command)
    assert "up to date" in cli(*command).out
    write_split(tmp_path / "corpus", "train-clean-5", 3)
    shutil.rmtree(tmp_path / "corpus/dev-clean")
    cli(*command)
    assert [len(texts(path)) for path in tmp_path.glob("*.jsonl.gz")] == [4]


def test_other_peoples_manifests_are_not_overwritten(cli, tmp_path):
    write_split(tmp_path / "corpus", "dev-clean", 2)
    (tmp_path / "librispeech_cuts_dev-clean.jsonl.gz").write_text("mine")
    assert (
        "not written by Earful"
        in cli("prepare", tmp_path / "corpus", "--manifest-dir", tmp_path, fails=True).err
    )
    assert (tmp_path / "librispeech_cuts_dev-clean.jsonl.gz").read_text() == "mine"


def test_the_sample_is_small_and_its_splits_share_no_sentence(cli, tmp_path):
    assert sum(path.stat().st_size for path in PACKED.iterdir()) <= 3_000_000
    assert "synthetic" in cli("prepare", "sample", "--manifest-dir", tmp_path).out
    sentences = [text for path in tmp_path.glob("sample_cuts_*") for text in texts(path).values()]
    assert len(sentences) == len(set(sentences)) == 600


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Mini LibriSpeech in miniature, on loopback. It breaks off each archive's first transfer."""
    state = SimpleNamespace(files={}, requests=[], honours_ranges=True)
    for speaker, split in enumerate(["dev-clean-2", "train-clean-5"]):
        write_split(tmp_path / "source", split, speaker)
        with tarfile.open(tmp_path / "archive", "w:gz") as archive:
            archive.add(tmp_path / "source" / split, f"LibriSpeech/{split}")
        state.files[f"{split}.tar.gz"] = (tmp_path / "archive").read_bytes()
    checksums = [f"{hashlib.md5(content).hexdigest()}  {name}\n" for name, content in state.files.items()]
    state.files["md5sum.txt"] = "".join(checksums).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/31/")
            if name not in state.files:
                return self.send_error(404)
            asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((name, asked))
            body = state.files[name][asked * state.honours_ranges :]
            self.send_response(206 if asked and state.honours_ranges else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body if asked else body[:1000])

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        state.command = ("prepare", "mini-librispeech", "--manifest-dir", tmp_path, "--mirror", url)
        yield state
        server.shutdown()


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_downloads_resume_and_happen_once(cli, mirror, tmp_path, honours_ranges):
    mirror.honours_ranges = honours_ranges
    cli(*mirror.command)
    assert ("train-clean-5.tar.gz", 1000) in mirror.requests
    assert len(texts(tmp_path / "librispeech_cuts_train-clean-5.jsonl.gz")) == 2
    mirror.requests.clear()
    cli(*mirror.command)
    assert not mirror.requests


def test_a_corrupt_or_missing_download_is_named_and_can_be_retried(cli, mirror):
    good = mirror.files["dev-clean-2.tar.gz"]
    mirror.files["dev-clean-2.tar.gz"] = good[::-1]
    assert "dev-clean-2.tar.gz has the wrong checksum" in cli(*mirror.command, fails=True).err
    del mirror.files["dev-clean-2.tar.gz"]
    assert "Could not download" in cli(*mirror.command, fails=True).err
    mirror.files["dev-clean-2.tar.gz"] = good
    cli(*mirror.command)


@pytest.mark.parametrize(
    ("name", "value"),
    [("--mirror", "x"), ("--download-dir", "x"), ("--encoding", "cp1250"), ("--audio-root", ".")],
)
def test_a_flag_that_the_source_leaves_idle_is_refused(prepare, corpus, name, value):
    assert f"{name} has no effect" in prepare(corpus / "audio", name, value, fails=True).err

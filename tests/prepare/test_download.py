"""Downloading, from a server on loopback that misbehaves."""

import hashlib
import http.server
import io
import shutil
import tarfile
import threading
import time
from types import SimpleNamespace

import pytest
from kit import melody, write_audio

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests

DEV = "dev-clean-2.tar.gz"


@pytest.fixture
def mirror(cli, tmp_path, monkeypatch):
    """Mini LibriSpeech in miniature. `faults` holds what happens to the next requests for DEV."""
    state = SimpleNamespace(files={}, requests=[], faults=[], honours_ranges=True)

    def publish(split, members):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
            for name, content in members.items():
                (member := tarfile.TarInfo(f"LibriSpeech/{split}/{name}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        state.files[f"{split}.tar.gz"] = buffer.getvalue()
        checksums = [f"{hashlib.md5(content).hexdigest()}  {name}\n" for name, content in state.files.items()]
        state.files["md5sum.txt"] = "".join(checksums).encode()

    for number, split in enumerate(["dev-clean-2", "train-clean-5"]):
        audio = write_audio(tmp_path / "a.flac", melody(1, number)).read_bytes()
        publish(split, {f"1/1/1-1-{number}.flac": audio, "1/1/1-1.trans.txt": f"1-1-{number} HI".encode()})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, asked = self.path.removeprefix("/31/"), int(self.headers.get("Range", "bytes=0-")[6:-1])
            fault = None
            if self.command == "GET":
                state.requests.append((name, asked))
                fault = state.faults.pop(0) if state.faults and name == DEV else None
            if name not in state.files or isinstance(fault, int):
                return self.send_error(fault or 404)
            first, whole = asked * state.honours_ranges, state.files[name]
            body = whole[first:][: 1000 if fault == "short" else None]
            self.send_response(206 if first else 200)
            if first:
                self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.command == "GET" and self.wfile.write(
                body[: asked - first + 1000] if fault == "drop" else body
            )

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def prepare(fails=False):
        url = f"http://127.0.0.1:{server.server_port}"
        result = cli("prepare", "mini-librispeech", "--manifest-dir", tmp_path, "--mirror", url, fails=fails)
        assert fails or list(read_cuts(find_manifests(tmp_path)).texts) == ["HI", "HI"]
        return result

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.prepare, state.publish = prepare, publish
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "honours_ranges", "offsets"),
    [
        (["drop"] * 9, True, range(0, 10_000, 1000)),
        (["drop"] * 9, False, range(0, 10_000, 1000)),
        ([503, "drop", 502, 429], True, [0, 0, 1000, 1000, 1000]),
        (["drop", "short", "short"], True, [0, 1000, 2000, 3000]),
    ],
)
def test_a_download_outlasts_faults_and_happens_once(mirror, tmp_path, faults, honours_ranges, offsets):
    mirror.faults, mirror.honours_ranges = list(faults), honours_ranges
    mirror.prepare()
    assert [asked for name, asked in mirror.requests if name == DEV] == list(offsets)
    assert not list(tmp_path.rglob("*.tar.gz*"))
    mirror.requests.clear()
    mirror.prepare()
    assert not mirror.requests


def test_a_corrupt_or_missing_download_is_named_and_can_be_retried(mirror):
    good = mirror.files[DEV]
    mirror.files[DEV] = good[::-1]
    assert DEV in mirror.prepare(fails=True).err
    del mirror.files[DEV]
    assert "--mirror" in mirror.prepare(fails=True).err
    mirror.files[DEV], mirror.faults = good, ["drop", *[503] * 6]
    assert "--mirror" in mirror.prepare(fails=True).err
    mirror.prepare()
    assert [asked for name, asked in mirror.requests if name == DEV][-1] == 1000


def test_an_archive_of_the_users_is_used_and_left(mirror, tmp_path):
    (archive := tmp_path / "download" / DEV).parent.mkdir()
    archive.write_text("mine")
    assert str(archive) in mirror.prepare(fails=True).err and archive.read_text() == "mine"
    archive.write_bytes(mirror.files[DEV])
    mirror.prepare()
    assert archive.exists() and (DEV, 0) not in mirror.requests


def test_unpacking_stays_in_its_folder(mirror, tmp_path):
    mirror.publish("dev-clean-2", {"../../../escaped": b"text"})
    assert "escaped" in mirror.prepare(fails=True).err and not list(tmp_path.rglob("escaped"))


def test_the_free_space_is_checked_before_the_first_archive(mirror, monkeypatch):
    free = 2.5 * len(mirror.files[DEV])  # Enough for either split, but not for both.
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1e12, free=free))
    assert "--download-dir" in mirror.prepare(fails=True).err
    assert mirror.requests == [("md5sum.txt", 0)]

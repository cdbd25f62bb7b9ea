import csv
import gzip
import io
import json
import os
import shutil
import tarfile
from functools import partial
from pathlib import Path

import lhotse
import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import webdataset
from kit import as_flags, contents, finetune_flags, melody, notes, pretrain_flags, write_audio
from processes import finish, start

from benchmarks.shard_writers import Sample, write_parquet, write_shar, write_tars
from earful.audio import members
from earful.audio.reading import UnreadableAudio, read_audio
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.prepare import audit
from earful.prepare.config import PrepareConfig
from earful.prepare.readers.sources import read_sources

WRITERS = {
    "tar": write_tars,
    "shar": write_shar,
    "snappy": partial(write_parquet, row_group_size=2),
    "plain": partial(write_parquet, row_group_size=2, compression="none"),
}
TEXTS = ["DO RE MI", "FA SOL", "LA TI DÖ"]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Seven clips for training and three for testing, as files and in each kind of shard."""
    root = tmp_path_factory.mktemp("stores")
    for split, numbers in (("train", range(7)), ("test", range(7, 10))):
        samples = []
        for n in numbers:
            rate = 22_050 if n == 1 else 16_000
            audio = melody(2 + n / 10, n, rate)
            audio = np.stack([audio, audio / 2], 1) if n == 2 else audio
            path = write_audio(root / f"files/talks/{split}/clip{n}.flac", audio, rate)
            samples.append(Sample(path, TEXTS[n % 3], f"speaker{n % 4}", ["cy", "en"][n % 2]))
        with (root / f"files/talks/{split}/metadata.csv").open("w") as file:
            csv.writer(file).writerows([("path", "text", "speaker", "language"), *samples])
        for kind, write in WRITERS.items():
            write(root / kind / "talks", split, samples, 3)
    return root


@pytest.fixture
def read(cli, tmp_path):
    """Prepare, and return all that later commands can learn of each cut."""

    def run(*arguments, into="manifests"):
        run.output = cli("prepare", *arguments, "--manifest-dir", tmp_path / into)
        found = {}
        for manifest in find_manifests(tmp_path / into):
            cuts = read_cuts([manifest])
            languages = np.array(cuts.index.value("origins")["language"])[cuts.numbers("origin")]
            for row, id in enumerate(cuts.ids):
                audio = cuts.audio(row).tobytes(), cuts.audio(row, 9000, 5000).tobytes()
                found[id] = manifest.name, cuts.texts[row], cuts.speakers[row], languages[row], hash(audio)
        return found

    return run


@pytest.fixture
def expected(read, stores):
    found = read(stores / "files/talks", into="of-files")
    assert found["clip8"][:4] == ("talks_cuts_test.jsonl.gz", "LA TI DÖ", "speaker0", "cy")
    return found


@pytest.fixture
def copy_of(stores, tmp_path):
    return lambda kind: shutil.copytree(stores / kind / "talks", tmp_path / "talks")


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


def write_tar(path, members, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def encoded(seed, format="FLAC", seconds=2.5):
    soundfile.write(file := io.BytesIO(), melody(seconds, seed), 16_000, format=format)
    return file.getvalue()


@pytest.mark.parametrize("kind", WRITERS)
def test_shards_give_what_files_give_and_only_compressed_ones_are_copied(
    kind, stores, read, expected, tmp_path
):
    before, open_files = contents(stores / kind), len([*Path("/proc/self/fd").iterdir()])
    assert read(stores / kind / "talks") == expected
    assert not read.output.err and contents(stores / kind) == before
    assert (size(tmp_path / "manifests") > size(stores / kind) / 20) == (kind == "snappy")
    assert len([*Path("/proc/self/fd").iterdir()]) <= open_files
    assert read(stores / kind / "talks") == expected
    assert "up to date" in read.output.out and "Listing" not in read.output.out


@pytest.mark.slow
def test_each_kind_goes_from_prepare_to_the_same_wer(cli, stores, tmp_path):
    results = []
    for kind in ("files", "tar", "shar", "snappy"):
        root = tmp_path / kind
        folder = as_flags({"manifest_dir": root / "manifests"})
        cli("prepare", stores / kind / "talks", *folder)
        cli("label", *folder, "--label-dir", root / "labels", "--num-clusters", 5)
        cli(*pretrain_flags(root, root / "hubert", max_updates=1))
        tuning = {
            "pretrained_dir": root / "hubert/last.pt",
            "manifest_dir": root / "manifests",
            "max_updates": 1,
        }
        cli(*finetune_flags(root, root / "ctc", **tuning))
        cuts = root / "manifests/talks_cuts_test.jsonl.gz"
        out = cli("decode", "--exp-dir", root / "ctc", "--cuts", cuts, "--out-dir", root / "out").out
        scores = json.loads((root / "out/scores.json").read_text())
        results.append((scores["wer"], scores["languages"], (root / "out/hypotheses.txt").read_text()))
    assert results.count(results[0]) == 4 and "cy: WER" in out
    assert {name: own["words"] for name, own in scores["languages"].items()} == {"cy": 3, "en": 5}


def test_a_long_member_is_read_through_a_window(stores, read, expected, monkeypatch):
    monkeypatch.setattr(members, "_MOST_COPIED", 0)
    assert read(stores / "tar/talks") == expected


def test_patterns_name_shards(cli, stores, read, expected):
    train = {id: cut for id, cut in expected.items() if "train" in cut[0]}
    for number, pattern in enumerate(
        ["tar/talks/train-{000000..000002}.tar", "plain/*/data/train*", "shar/talks/train/cuts.*.jsonl.gz"]
    ):
        assert read(stores / pattern, into=str(number)) == train
    assert "000003.tar" in cli("prepare", stores / "tar/talks/train-{000000..3}.tar", fails=True).err


def test_splits_follow_the_usual_names(read, tmp_path):
    names = ["train-clean-100-000003", "validation_0", "test/shard-1", "other-0001"]
    for seed, name in enumerate(names):
        write_tar(tmp_path / f"welsh/{name}.tar", {f"{seed}.flac": encoded(seed)})
    splits = [cut[0].removesuffix(".jsonl.gz") for _, cut in sorted(read(tmp_path / "welsh").items())]
    assert splits == ["welsh_cuts_train-clean-100", "welsh_cuts_dev", "welsh_cuts_test"]
    assert "other-0001.tar" in read.output.err


def test_members_get_the_audit(read, tmp_path):
    samples = {
        "./a/one.two.FLAC": encoded(0),
        "./a/one.json": '\ufeff{"Transcription": " Ja  ja", "id": 7, "words": [1]}'.encode(),
        "a/._one.two.flac": b"a Mac's note",
        "sphere.sph": encoded(1, "NIST"),
        "sphere.json": b"{",
        "song.mp3": encoded(2, "MP3"),
        "broken.wav": b"RIFF and no more",
        "long.flac": encoded(3, seconds=45),
        "orphan.txt": b"Nobody says it",
    }
    cuts = read(write_tar(tmp_path / "mixed/0.tar", samples), "--keep-non-speech", 1)
    assert {id.partition("-")[0] for id in cuts} == {"one.two", "sphere", "song", "long"} and len(cuts) > 5
    assert cuts["one.two"][1] == "Ja ja" and len(list(tmp_path.glob("manifests/converted/*/*"))) == 1
    reasons = " ".join(notes(tmp_path / "manifests").values())
    assert all(
        part in reasons for part in ("(clip broken)", "without audio", "transcript that cannot be read")
    )


@pytest.mark.parametrize(
    ("kind", "name", "damage"),
    [
        ("tar", "train-000001.tar", "cut"),
        ("tar", "train-000001.tar", "header"),
        ("shar", "train/recording.000001.tar", "cut"),
        ("shar", "train/recording.000001.tar", "gone"),
        ("shar", "train/cuts.000001.jsonl.gz", "cut"),
        ("shar", "train/cuts.000001.jsonl.gz", "gone"),
        ("snappy", "data/train-00001-of-00003.parquet", "cut"),
    ],
)
def test_a_damaged_shard_is_named_and_the_others_are_kept(kind, name, damage, copy_of, read, expected):
    whole = (path := copy_of(kind) / name).read_bytes()
    path.write_bytes(whole[: len(whole) // 2] if damage == "cut" else whole.replace(b"clip4.f", b"clap4.f"))
    if damage == "gone":
        path.unlink()
    found = read(path.parents[name.count("/")])
    assert found.items() < expected.items() and expected.keys() - found.keys() <= {"clip3", "clip4", "clip5"}
    assert "damaged" in read.output.err and path.name in read.output.err
    path.write_bytes(whole)
    assert read(path.parents[name.count("/")]) == expected


def test_compressed_tars_are_read_from_plain_copies(copy_of, read, expected, tmp_path):
    folder = copy_of("tar")
    for path in folder.glob("train*"):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
        path.unlink()
    assert read(folder) == expected and not read.output.err
    assert len(list(tmp_path.glob("manifests/packed/talks/*"))) == 3
    cut = folder / "train-000001.tar.gz"
    cut.write_bytes(cut.read_bytes()[:-30_000])
    assert read(folder, into="damaged").items() < expected.items() and cut.name in read.output.err


@pytest.mark.parametrize(
    "options",
    [{"compression": "zstd"}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}],
    ids=["compressed", "encoded"],
)
def test_the_copy_of_a_parquet_file_keeps_the_splits_of_its_paths(read, tmp_path, options):
    splits = {"a": "train", "b": "test"}
    rows = [
        {"audio": {"bytes": encoded(seed), "path": f"{splits[id]}/{id}.flac"}}
        for seed, id in enumerate(splits)
    ]
    found = read(table_in(tmp_path / "hub/0.parquet", rows, **options))
    assert {id: cut[0] for id, cut in found.items()} == {
        id: f"hub_cuts_{splits[id]}.jsonl.gz" for id in splits
    }
    assert list(tmp_path.glob("manifests/packed/hub/*.tar"))


def test_the_address_of_a_parquet_row_opens(stores):
    shard = stores / "snappy/talks/data/train-00001-of-00003.parquet"
    expected = read_audio(str(stores / "files/talks/train/clip4.flac"))
    np.testing.assert_array_equal(read_audio(f"{shard}#row=0.1,audio"), expected)
    with pytest.raises(UnreadableAudio):
        read_audio(f"{shard}#row=0.9,audio")


def test_packs_are_webdataset_and_outlast_their_source(copy_of, read, expected, tmp_path):
    source = copy_of("shar")
    assert read(source, "--pack", 1) == expected
    packs = sorted(tmp_path.glob("manifests/packed/talks/*"))
    samples = list(webdataset.WebDataset(list(map(str, packs)), shardshuffle=False))
    assert sorted(json.loads(sample["json"])["id"] for sample in samples if "flac" in sample) == sorted(
        expected
    )
    packs[0].write_bytes(packs[0].read_bytes()[:5000])
    assert read(source) == expected and "Packing 1 shards" in read.output.out
    shutil.rmtree(source)
    assert read(tmp_path / "manifests/packed/talks", into="again") == expected


def test_files_and_their_converted_copies_are_packed_and_unpacked(tree, cli, read):
    folder = tree / "talks/manifests"
    loose = read(tree / "talks", into=folder)
    assert read(tree / "talks", "--pack", 1, into=folder) == loose == read(tree / "talks", into=folder)
    assert all(".tar#" in path for path in read_cuts(find_manifests(folder)).paths)
    assert not list(folder.glob("converted/*/*"))
    assert read(tree / "talks", "--pack", 0, into=folder) == loose and not list(folder.glob("packed/*/*"))


def test_hugging_faces_class_labels_and_numbered_rows(read, tmp_path):
    rows = [{"id": 5, "audio": {"bytes": encoded(0), "path": None}, "language": n} for n in range(2)]
    about = {"info": {"features": {"language": {"names": ["cy", "en"], "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(table, tmp_path / "0.parquet", compression="none")
    assert {id: cut[3] for id, cut in read(tmp_path / "0.parquet").items()} == {"0-0-0": "cy", "0-0-1": "en"}


def test_a_shar_of_excerpts_and_sides_reads_as_lhotse_reads_it(stores, cli, tmp_path):
    stereo = lhotse.Recording.from_file(stores / "files/talks/train/clip2.flac").to_cut()
    cut = stereo.to_mono()[1].truncate(offset=0.5, duration=1.5)
    (tmp_path / "shar").mkdir()
    lhotse.CutSet([cut]).to_shar(tmp_path / "shar", {"recording": "wav"})
    cli("prepare", tmp_path / "shar", "--manifest-dir", tmp_path)
    np.testing.assert_allclose(read_cuts(find_manifests(tmp_path)).audio(0), cut.load_audio()[0], atol=1e-4)


def test_an_interrupted_prepare_resumes(cli, stores, read, expected, tmp_path, monkeypatch):
    real, seen = audit.audit_file, []

    def failing(utterances, copy):
        seen.append(utterances[0].id)
        if len(seen) == 6:
            raise KeyboardInterrupt
        return real(utterances, copy)

    monkeypatch.setattr(audit, "audit_file", failing)
    cli(
        "prepare",
        stores / "tar/talks",
        "--manifest-dir",
        tmp_path / "manifests",
        "--num-workers",
        1,
        fails=True,
    )
    assert read(stores / "tar/talks") == expected
    assert "5 of 10 files" in read.output.out and "Listing" not in read.output.out


@pytest.mark.slow
def test_moved_shards_keep_their_labels_and_their_run(cli, copy_of, tmp_path):
    folder, source = ["--manifest-dir", tmp_path / "manifests"], copy_of("tar")
    cli("prepare", source, *folder)
    cli(*(label := ["label", *folder, "--label-dir", tmp_path / "labels", "--num-clusters", 5]))
    cli(*pretrain_flags(tmp_path, tmp_path / "exp", max_updates=1))
    source = shutil.move(source, tmp_path / "elsewhere/talks")
    assert "earful prepare" in cli(*pretrain_flags(tmp_path, tmp_path / "exp", max_updates=2), fails=True).err
    cli("prepare", source, *folder)
    assert "up to date" in cli(*label).out
    assert "Resuming" in cli(*pretrain_flags(tmp_path, tmp_path / "exp", max_updates=2)).out


@pytest.mark.slow
def test_ranks_share_the_work_and_write_the_same_manifests(cli, stores, tmp_path):
    sources = [stores / "tar/talks", stores / "shar/talks/test"]
    cli("prepare", *sources, "--manifest-dir", tmp_path / "one")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = finish(start(["prepare", *sources, "--manifest-dir", tmp_path / "two"], torchrun))
    assert output.count("Listing 5 shards") == 1 and contents(tmp_path / "one") == contents(tmp_path / "two")
    write_tar(tmp_path / "bad/0.tar", {"a.flac": encoded(0)})
    write_tar(tmp_path / "bad/1.tgz", {"b.flac": encoded(1), "b.txt": b"\xff"}, "w:gz")
    flags = ["--manifest-dir", tmp_path / "three", "--world-size", 3]
    assert "b.txt, line 1" in finish(start(["prepare", tmp_path / "bad", *flags]), 1)
    finish(start(["prepare", tmp_path / "bad", *flags, "--pack", "--encoding", "cp1252"]))
    assert len(list(tmp_path.glob("three/packed/bad/*.tar"))) == 2


def test_a_pack_that_is_the_only_copy_stays(copy_of, read, expected, tmp_path):
    read(source := copy_of("tar"), "--pack")
    (source / "train-000001.tar").unlink()
    assert read(source) == expected and "train-000001.tar" in read.output.err
    assert read(tmp_path / "manifests/packed/talks") == expected and not read.output.err


def test_a_manifest_of_addresses_is_a_source_like_any_other(stores, read, expected, tmp_path):
    read(stores / "tar/talks", into="all")
    for _ in range(2):
        assert read(*find_manifests(tmp_path / "all")) == expected and "copies" not in read.output.out
    assert not (tmp_path / "manifests/packed").exists()


def test_names_that_come_again_and_sidecars_with_dots_keep_their_texts(read, tmp_path):
    (path := tmp_path / "merged/0.tar").parent.mkdir()
    with tarfile.open(path, "w") as tar:
        for seed in range(4):
            sidecar = json.dumps(
                {"text": f"clip {seed}", "id": str(seed), "split": ["train", "test"][seed // 3]}
            )
            for suffix, content in (("audio.flac", encoded(seed)), ("meta.json", sidecar.encode())):
                (info := tarfile.TarInfo(f"{seed % 2}.{suffix}")).size = len(content)
                tar.addfile(info, io.BytesIO(content))
    found = {id: (cut[0].partition("_cuts_")[2][:4], cut[1]) for id, cut in read(path).items()}
    assert found == {str(n): ("test" if n == 3 else "trai", f"clip {n}") for n in range(4)}


def test_a_pattern_keeps_test_data_apart(read, tmp_path):
    for seed, split in enumerate(["train", "test"]):
        (tmp_path / split).mkdir()
        write_tar(tmp_path / f"{split}/en/0.tar", {f"{split}.flac": encoded(seed)})
    found = read(tmp_path / "*/en/*.tar")
    assert {id: cut[0] for id, cut in found.items()} == {
        id: f"en_cuts_{id}.jsonl.gz" for id in ("train", "test")
    }


def test_a_bad_header_does_not_pass_for_the_end_of_a_tar(read, tmp_path):
    path = write_tar(tmp_path / "talks/0.tar", {f"clip{n}.flac": encoded(n) for n in range(3)})
    path.write_bytes(path.read_bytes().replace(b"clip1.flac", b"clap1.flac"))
    assert read(path).keys() == {"clip0"} and "beyond byte" in notes(tmp_path / "manifests")["0.tar"]


def table_in(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **{"compression": "none"} | options)
    return path


def test_a_column_of_splits_holds_clips_out_of_a_training_shard(read, cli, tmp_path):
    splits = {"a": "train", "b": "Validation", "c": "test", "d": "fold9"}
    rows = [
        {"audio": {"bytes": encoded(n), "path": id}, "text_normalized": id, "split": splits[id]}
        for n, id in enumerate(splits)
    ]
    hub = table_in(tmp_path / "hub/train-00000-of-00001.parquet", rows).parent
    assert "--split fold9=" in cli("prepare", hub, "--manifest-dir", tmp_path / "m", fails=True).err
    assert {cut[1]: cut[0] for cut in read(hub, "--split", "fold9=skip").values()} == {
        id: f"hub_cuts_{split}.jsonl.gz" for id, split in zip("abc", ["train", "dev", "test"], strict=True)
    }


def test_partitions_give_splits_and_languages(read, tmp_path):
    for seed, folder in enumerate(["split=train/language=cs", "split=dev/language=cy"]):
        table_in(tmp_path / f"hub/{folder}/part-0.parquet", [{"audio_bytes": encoded(seed), "text": "so"}])
    expected = {("hub_cuts_train.jsonl.gz", "cs"), ("hub_cuts_dev.jsonl.gz", "cy")}
    for into, source in enumerate(["hub", "hub/*/*/*.parquet"]):
        assert {(cut[0], cut[3]) for cut in read(tmp_path / source, into=str(into)).values()} == expected


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_parquet_may_name_files(read, tmp_path, compression):
    write_audio(tmp_path / "hub/audio/a.flac", melody(2.5))
    named = {"audio": {"bytes": None, "path": "audio/a.flac"}, "text": "A"}
    held = {"audio": {"bytes": encoded(1), "path": "b.flac"}, "text": "B"}
    for into, rows in enumerate([[named], [named, held]]):
        found = read(table_in(tmp_path / "hub/train.parquet", rows, compression=compression), into=str(into))
        assert [cut[1] for cut in found.values()] == [row["text"] for row in rows]


@pytest.mark.parametrize("source", ["", "manifest.json"])
def test_a_list_beside_tars_describes_their_members(read, tmp_path, source):
    tar = write_tar(tmp_path / "talks/audio_0.tar", {"_x_a.flac": encoded(0), "_x_b.flac": encoded(1)})
    rows = [
        {"audio_filepath": f"_x_{id}.flac", "text": id, "split": split}
        for id, split in [("a", "train"), ("b", "test")]
    ]
    tar.with_name("manifest.json").write_text("\n".join(map(json.dumps, rows)))
    found = {cut[1]: cut[0] for cut in read(tar.parent / source).values()}
    assert found == {"a": "talks_cuts_train.jsonl.gz", "b": "talks_cuts_test.jsonl.gz"}


def test_shar_shards_are_recognised_without_a_listing_for_each(tmp_path, monkeypatch):
    (tmp_path / "shar").mkdir()
    for number in range(50):
        for name in ("cuts.{}.jsonl.gz", "recording.{}.tar", "words.{}.jsonl.gz"):
            (tmp_path / "shar" / name.format(f"{number:06}")).touch()
    listings = []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listings.append(path) or real(path))
    (parts,) = read_sources([str(tmp_path / "shar")], PrepareConfig()).values()
    assert [len(part.shards) for part in parts.values()] == [50] and len(listings) < 10


def test_members_may_begin_with_underscores(read, tmp_path):
    samples = {"___a.flac": encoded(0), "___a.txt": b"A", "__b__.flac": encoded(1), "__index__.json": b"{}"}
    found = read(write_tar(tmp_path / "talks/0.tar", samples))
    assert {id: cut[1] for id, cut in found.items()} == {"___a": "A", "__b__": ""} and not read.output.err


def header(kind, size, content=b""):
    info = tarfile.TarInfo("bad.flac")
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT) + content.ljust(512 * bool(content), b"\0")


HEADERS = {
    "negative size": header(tarfile.REGTYPE, -512),
    "negative pax size": header(tarfile.XHDTYPE, 14, b"14 size=-1536\n") + header(tarfile.REGTYPE, 0),
    "negative name": header(tarfile.GNUTYPE_LONGNAME, -512),
    "huge name": header(tarfile.GNUTYPE_LONGNAME, 2**40),
    "huge attributes": header(tarfile.XHDTYPE, 2**40),
    "many names": header(tarfile.GNUTYPE_LONGNAME, 2, b"a") * 2000,
}


@pytest.mark.parametrize("fault", HEADERS)
def test_a_shard_with_an_impossible_header_is_rejected_by_name(read, tmp_path, fault):
    good = write_tar(tmp_path / "talks/0.tar", {"a.flac": encoded(0, seconds=1)})
    bad = HEADERS[fault] + bytes(1024)
    good.with_name("1.tar").write_bytes(bad)
    good.with_name("2.tar").write_bytes(header(tarfile.DIRTYPE, 0) + bad)
    good.with_name("3.tar.gz").write_bytes(gzip.compress(bad))
    assert read(good.parent, "--pack").keys() == {"a"}
    reasons = notes(tmp_path / "manifests")
    assert all("damaged shard" in reasons[name] for name in ("1.tar", "2.tar", "3.tar.gz"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a" * 2_000_000, "a.txt, line 1 has more than 1,000,000 characters"),
        ("a.txt", (b"a" * 999 + b"\n") * 2000, "a.txt has more than 1,000,000 characters"),
        ("a.json", b'{\n"text": "\xd8eka"}', "a.json, line 2 is not utf-8"),
    ],
    ids=["one line", "many lines", "encoding"],
)
def test_a_transcript_in_a_tar_is_refused_by_name(prepare, tmp_path, name, content, message):
    path = write_tar(tmp_path / "talks/0.tar", {"a.flac": encoded(0), name: content})
    assert f"0.tar, {message}" in prepare(path, fails=True).err


def test_transcripts_in_a_tar_have_the_encoding_that_is_named(prepare, tmp_path):
    texts = {"a.txt": "Řeka\r\nteče".encode("cp1250"), "b.txt": "Řeka teče".encode("utf-16")}
    path = write_tar(tmp_path / "talks/0.tar", {"a.flac": encoded(0), "b.flac": encoded(1), **texts})
    assert prepare(path, "--encoding", "cp1252").texts["a"] == "Øeka teèe"
    assert prepare(path, "--encoding", "cp1250").texts == {"a": "Řeka teče", "b": "Řeka teče"}


@pytest.mark.parametrize("name", ["en/test.tsv", "testing_list.txt", "1/1-1.trans.txt"])
def test_an_archive_with_lists_must_be_unpacked(prepare, tmp_path, name):
    path = write_tar(tmp_path / "talks/all.tar.gz", {"en/a.flac": encoded(0), name: b"a.flac"}, "w:gz")
    assert f"{path} has {name}" in prepare(path, fails=True).err and not list(tmp_path.glob("out/packed/*/*"))


@pytest.mark.parametrize("kind", ["parquet", "tar", "cuts", "shar"])
@pytest.mark.parametrize(
    ("column", "values", "flags"),
    [("usage", ["train", "test"], []), ("is_test", [False, True], ["--split", "is_test=test"])],
)
def test_any_column_of_a_shard_or_a_cut_may_hold_splits(read, tmp_path, kind, column, values, flags):
    source = tmp_path / "talks"
    source.mkdir()
    clips = {id: (encoded(seed), {column: values[seed]}) for seed, id in enumerate("ab")}
    if kind == "parquet":
        rows = [{"audio": {"bytes": audio, "path": id}} | own for id, (audio, own) in clips.items()]
        table_in(source / "0.parquet", rows)
    elif kind == "tar":
        sidecars = {f"{id}.json": json.dumps(own).encode() for id, (_, own) in clips.items()}
        write_tar(source / "0.tar", sidecars | {f"{id}.flac": audio for id, (audio, _) in clips.items()})
    else:
        cuts = []
        for id, (audio, own) in clips.items():
            (tmp_path / f"{id}.flac").write_bytes(audio)
            cuts.append(lhotse.Recording.from_file(tmp_path / f"{id}.flac").to_cut())
            cuts[-1].custom = own
        if kind == "cuts":
            lhotse.CutSet(cuts).to_file(source / "all.jsonl")
        else:
            lhotse.CutSet(cuts).to_shar(source, {"recording": "wav"})
    found = {id: cut[0] for id, cut in read(source, *flags).items()}
    assert found == {"a": "talks_cuts_train.jsonl.gz", "b": "talks_cuts_test.jsonl.gz"}

"""Print the preset that suits a corpus and this machine."""

import argparse
from pathlib import Path

import torch

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests

HOURS_FOR_BASE = 50


def choose_preset(corpus: str, manifest_dir: Path, on_gpu: bool) -> str:
    if corpus == "sample":
        return "tiny"
    if on_gpu and (manifests := find_manifests(manifest_dir, "train")):
        return "base" if read_cuts(manifests).seconds >= HOURS_FOR_BASE * 3600 else "small"
    return "small"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("manifest_dir", type=Path)
    parser.add_argument("--device", default="auto", help="cuda answers as if there were a GPU")
    flags = parser.parse_args()
    on_gpu = flags.device == "cuda" or (flags.device == "auto" and torch.cuda.is_available())
    print(choose_preset(flags.corpus, flags.manifest_dir, on_gpu))

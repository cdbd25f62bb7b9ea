"""Print the preset that suits a corpus and this machine. Usage: CORPUS MANIFEST_DIR [--as-if-gpu]"""

import sys
from pathlib import Path

import torch

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests

HOURS_FOR_BASE = 50


def choose_preset(corpus: str, manifest_dir: Path, as_if_gpu: bool = False) -> str:
    if corpus == "sample":
        return "tiny"
    if (as_if_gpu or torch.cuda.is_available()) and (manifests := find_manifests(manifest_dir, "train")):
        return "base" if read_cuts(manifests).seconds >= HOURS_FOR_BASE * 3600 else "small"
    return "small"


if __name__ == "__main__":
    print(choose_preset(sys.argv[1], Path(sys.argv[2]), "--as-if-gpu" in sys.argv[3:]))

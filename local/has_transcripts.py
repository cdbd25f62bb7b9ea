"""Exit with 0 if a training cut in the manifest folder has a transcript. Usage: MANIFEST_DIR"""

import gzip
import json
import sys
from pathlib import Path


def has_transcripts(manifest: Path) -> bool:
    with gzip.open(manifest, "rt", encoding="utf-8") as lines:
        return any(part.get("text") for line in lines for part in json.loads(line).get("supervisions", []))


if __name__ == "__main__":
    sys.exit(not any(map(has_transcripts, Path(sys.argv[1]).glob("*_cuts_train*.jsonl.gz"))))

"""Print `true` unless the manifests are those of these corpora, where they now are.

Usage: MANIFEST_DIR CORPUS...
"""

import sys
from pathlib import Path

from earful.errors import without_tracebacks
from earful.prepare.moves import is_elsewhere

if __name__ == "__main__":
    with without_tracebacks():
        print(str(is_elsewhere(sys.argv[2:], Path(sys.argv[1]))).lower())

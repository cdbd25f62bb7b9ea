"""Print whether `earful prepare --moved 1` must vouch for a manifest folder: true or false.

Usage: MANIFEST_DIR MAY_GROW CORPUS...   With MAY_GROW `true`, a corpus of a new name may be added.
"""

import sys
from pathlib import Path

from earful.errors import without_tracebacks
from earful.prepare.moves import has_namesake, is_elsewhere

if __name__ == "__main__":
    _, folder, may_grow, *corpora = sys.argv
    with without_tracebacks():
        print(str((has_namesake if may_grow == "true" else is_elsewhere)(corpora, Path(folder))).lower())

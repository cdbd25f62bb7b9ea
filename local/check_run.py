"""Stop run.sh before a stage builds on a run that went wrong. A trial of a few updates goes on."""

import sys
from pathlib import Path

from earful.errors import without_tracebacks
from earful.experiment.status import refuse_bad_run

if __name__ == "__main__":
    with without_tracebacks():
        refuse_bad_run(Path(sys.argv[1]), strict=False)

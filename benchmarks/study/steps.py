"""Work that is done only once, on one thread, and leaves a record of its result and its time."""

import fcntl
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import Any

from earful.io import atomic

Result = dict[str, Any]


class Steps:
    def __init__(self, folder: Path, jobs: int) -> None:
        self.folder, self._cores = folder, Semaphore(jobs)
        (folder / "steps").mkdir(parents=True, exist_ok=True)

    def once(self, name: str, command: list[str], work: Callable[[], Result]) -> Result:
        """`command` says what decides the result. Whoever asks for a step that is under way waits for it."""
        path = self.folder / "steps" / f"{name}.json"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with self._cores:
                    print(f"{name}: {shlex.join(command)}", flush=True)
                    began = time.monotonic()
                    result = work()
                    atomic.write(path, {"command": command, "seconds": time.monotonic() - began} | result)
        record = json.loads(path.read_text())
        if record["command"] != command:
            raise SystemExit(f"{path} was made with other settings. Give another --out.")
        return record

    def earful(self, name: str, *arguments: object) -> None:
        command = ["earful", *map(str, arguments)]
        self.once(name, command, partial(self._run, name, command))

    def minutes(self) -> dict[str, float]:
        records = {path.stem: json.loads(path.read_text()) for path in self.folder.glob("steps/*.json")}
        return {name: record["seconds"] / 60 for name, record in sorted(records.items())}

    def _run(self, name: str, command: list[str]) -> Result:
        log = self.folder / "steps" / f"{name}.log"
        with log.open("a") as file:
            done = subprocess.run(
                [sys.executable, "-m", *command],
                stdout=file,
                stderr=file,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        status = self.folder / name / "status"  # A trainer that was asked to stop exits with 0.
        if done.returncode or (status.exists() and status.read_text() != "finished\n"):
            raise SystemExit(f"{name} did not finish. See {log}; the same command resumes.")
        return {}

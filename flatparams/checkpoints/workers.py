"""A second process for a library that could take this one down with it: TensorFlow, or HDF5 on a damaged file."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

_START = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


class Library(NamedTuple):
    name: str
    package: str
    module: str  # the one of this folder that has its jobs


def _stop(process: subprocess.Popen[str], scratch: Path, owner: int) -> None:
    if os.getpid() == owner:
        with process:
            process.kill()
        shutil.rmtree(scratch, ignore_errors=True)


class Worker:
    """Runs serving.py for as long as a checkpoint that it read is in use."""

    _running: weakref.WeakValueDictionary[tuple[int, Library], Worker] = weakref.WeakValueDictionary()

    def __init__(self, library: Library) -> None:
        script = Path(__file__).with_name("serving.py")
        self.library, self.scratch, self._lock = library, Path(tempfile.mkdtemp(prefix="flatparams-")), threading.Lock()
        with (self.scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(script), library.module, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
            )
        self.stop = weakref.finalize(self, _stop, self._process, self.scratch, os.getpid())

    @classmethod
    def get(cls, library: Library, path: Path) -> Worker:
        if not importlib.util.find_spec(library.package):
            raise ImportError(f"{path}: this format needs {library.name}. Run 'pip install {library.package}'.")
        worker = cls._running.get((os.getpid(), library))
        if worker is None or not worker.stop.alive:
            worker = cls._running[os.getpid(), library] = cls(library)
        return worker

    def ask(self, path: Path, *request: Any) -> Any:
        """Errors name `path`."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                print(json.dumps(request, default=os.path.abspath), file=self._process.stdin, flush=True)
                line = self._process.stdout.readline()
            except BaseException:
                self.stop()  # its next reply would be taken for the answer to another request
                raise
        if not line:
            last = (self.scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            cause = last or "is it damaged?"
            raise ValueError(f"{path}: {self.library.name} stopped while it worked on this checkpoint ({cause}).")
        reply = json.loads(line)
        if "error" in reply:
            cause = " ".join(re.sub(r"\{\{.*?\}\}|\[Op:.*", "", reply["error"]).split())
            verb = "write" if request[0] == "pack" else "read"
            raise ValueError(f"{path}: {self.library.name} could not {verb} it ({cause}).")
        return reply["result"]

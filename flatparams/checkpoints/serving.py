"""The main script of a worker. It answers each line of JSON on its input with one on its output.

Its arguments are the module of this folder that has the `JOBS`, and the parent's `sys.path`.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import types


def serve(module: str, *path: str) -> None:
    sys.path[:] = path
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # This folder as a package without its __init__, which would import torch.
    package = sys.modules["flatparams_worker"] = types.ModuleType("flatparams_worker")
    package.__path__ = [os.path.dirname(__file__)]
    jobs = importlib.import_module(f"flatparams_worker.{module}").JOBS
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        try:
            reply = {"result": jobs[job](*arguments)}
        except Exception as error:
            reply = {"error": getattr(error, "message", None) or str(error) or type(error).__name__}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve(*sys.argv[1:])

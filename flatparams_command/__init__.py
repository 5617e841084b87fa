"""Starts the `flatparams` command. Importing the package imports torch, and `--help` need not wait for that."""

import importlib.util
import runpy
from pathlib import Path


def main() -> None:
    package = importlib.util.find_spec("flatparams")
    assert package and package.origin
    runpy.run_path(str(Path(package.origin).with_name("cli.py")), run_name="__main__")

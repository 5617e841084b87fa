"""Each example runs, and asserts the result that it claims."""

import ast
import runpy
import sys
from pathlib import Path

import pytest


def cases():
    for path in sorted(Path(__file__).parent.parent.glob("examples/*.py")):
        about = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
        if "torchrun" not in about:
            yield pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if "Hugging Face hub" in about else [])


@pytest.mark.parametrize("path", list(cases()))
def test_example(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out

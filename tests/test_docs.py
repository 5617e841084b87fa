"""Every example in the README, the docs and the docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import flatparams as fp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("flatparams/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        # Padded, so that a traceback gives the line of the page.
        padded = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(padded, str(page), "exec"), scope)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(importlib.import_module(name).__file__)
    # Read from the text, since doctest's finder passes over classes that name the package as their module.
    docstrings = re.findall(r'"""(.*?)"""', path.read_text(encoding="utf-8"), re.DOTALL)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for text in docstrings:
        runner.run(doctest.DocTestParser().get_doctest(text, {"torch": torch, "fp": fp}, name, str(path), 0))
    assert not runner.failures
    assert runner.tries or any("+SKIP" in text for text in docstrings)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"[\w.]+", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    packages = ("optim", "checkpoints", "distributed")
    names = {f"fp.{name}" for name in fp.__all__ if name not in packages}
    names |= {f"fp.{package}.{name}" for package in packages for name in getattr(fp, package).__all__}
    names |= {name for name in dir(fp.FlatParams) if not name.startswith("_")}
    assert names - listed == set()

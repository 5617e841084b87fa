"""Imports run one way: a folder uses only those in the layers below its own, and no modules form a circle."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    "cli",
    "checkpoints integrations distributed optim",
    "ensemble merging",
    "averaging",
    "model rules",
    "vectors",
    "execution",
    "memory tracing",
    "kernels",
    "compat",
    "__version__ _runtime recent versioning",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
FILES = {path.relative_to(ROOT / "flatparams").with_suffix("").parts: path for path in ROOT.glob("flatparams/**/*.py")}
FILES |= {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.glob("kernels/**/*.py")}
del FILES["__init__",]


def imports(parts):
    """The path below `flatparams` of each name that a module imports, for annotations too."""
    for node in ast.walk(ast.parse(FILES[parts].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level or not node.module.startswith("flatparams"), f"{parts} has an absolute import"
            base = (*parts[: len(parts) - node.level], *(node.module.split(".") if node.module else ()))
            yield from ((*base, alias.name) for alias in node.names if node.level)


def module_of(name):
    candidates = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
    return next((candidate for candidate in candidates if candidate in FILES), None)


def test_imports_run_downward():
    upward = [
        f"{'/'.join(parts)} imports {folder}"
        for parts in FILES
        for folder, *_ in imports(parts)
        if folder != parts[0] and DEPTH[folder] <= DEPTH[parts[0]]
    ]
    assert not upward


def test_no_modules_import_each_other():
    graph = {parts: set(map(module_of, imports(parts))) - {None} for parts in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_the_kernels_folder_is_no_package_of_its_own():
    # With this file, it would shadow Hugging Face's `kernels` package for anyone who runs from this checkout.
    assert not (ROOT / "kernels/__init__.py").exists()

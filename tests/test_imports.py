"""Imports run one way: a module or package uses only those in the layers below its own."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    "cli",
    "checkpoints integrations distributed optim",
    "averaging",
    "params",
    "gradient pruning",
    "rules vector",
    "algebra indexing loop packets stored",
    "arithmetic",
    "routine",
    "report",
    "coercion functional packing plan",
    "launch modules selection",
    "owned",
    "branches exchange operand staging",
    "engines layout tracing",
    "buffers",
    "alias kernels wrappers",
    "__version__ _runtime dynamo shards",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imports(path, parts):
    """The first name below `flatparams` of all that a file imports, other than for annotations."""
    body = ast.parse(path.read_text(encoding="utf-8")).body
    running = [top for top in body if not (isinstance(top, ast.If) and ast.unparse(top.test) == "TYPE_CHECKING")]
    for node in (node for top in running for node in ast.walk(top) if isinstance(node, ast.ImportFrom)):
        assert node.level or not node.module.startswith("flatparams"), f"{path} has an absolute import"
        base = [*parts[: len(parts) - node.level], *(node.module.split(".") if node.module else ())]
        yield from ([*base, alias.name][0] for alias in node.names if node.level)


def test_imports_run_downward():
    files = {path: path.relative_to(ROOT / "flatparams") for path in ROOT.glob("flatparams/**/*.py")}
    files |= {path: path.relative_to(ROOT) for path in ROOT.glob("kernels/*.py")}
    del files[ROOT / "flatparams/__init__.py"]
    upward = [
        f"{relative} imports {name}"
        for path, relative in files.items()
        for parts in [relative.with_suffix("").parts]
        for name in imports(path, parts)
        if name != parts[0] and DEPTH[name] <= DEPTH[parts[0]]
    ]
    assert not upward


def test_kernels_knows_nothing_of_models():
    for path in ROOT.glob("kernels/*.py"):
        assert set(imports(path, ("kernels", path.stem))) <= {"kernels", "_runtime"}
    # With one, the folder would shadow Hugging Face's `kernels` package for anyone who runs from this checkout.
    assert not (ROOT / "kernels/__init__.py").exists()

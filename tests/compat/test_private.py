"""Private names of other libraries appear in compat/ only, and losing them cannot break the import."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8"))
    for path in (*ROOT.glob("flatparams/**/*.py"), *ROOT.glob("kernels/**/*.py"))
    if "compat" not in path.relative_to(ROOT).parts
}
WIDELY_READ = {"_parameters", "_buffers", "_modules", "_version"}
STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_make", "_exit", "_Pickler", "_operator", "_functools"}
STANDARD_LIBRARY |= {"_generate_next_value_", "_member_type_", "_new_member_", "_value_repr_"}
DATA = {"_extra_state", "_embedding", "_KW", "_metadata", "_flatparams"}
DATA |= {"_g", "_v", "_orig", "_as"}  # how the names of some tensors and functions end
INSPECTION = {"_getframe", "currentframe", "getrefcount", "get_objects", "get_referrers"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)
        elif isinstance(node, ast.keyword):
            yield node.arg


def foreign(tree, ours):
    """Private names that are imported or reached from torch, or that we define nowhere."""
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    imports = [node for node in imports if not getattr(node, "level", 0)]
    roots = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    for node in imports:
        paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
        yield from filter(is_private, ".".join(paths).split("."))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in ours or ast.unparse(node).split(".")[0] in roots:
                yield node.attr
        elif isinstance(node, ast.Constant) and is_private(str(node.value)) and node.value not in ours:
            yield node.value


def test_private_names_stay_in_compat():
    ours = {name for tree in SOURCES.values() for name in defined(tree)}
    allowed = WIDELY_READ | STANDARD_LIBRARY | DATA | INSPECTION
    found = {(path.name, name) for path, tree in SOURCES.items() for name in foreign(tree, ours) if name not in allowed}
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "import torch as t; t._ours",
        "tensor._local_tensor",
        "getattr(tensor, '_spec')",
    ],
)
def test_the_scan_notices(source):
    assert list(foreign(ast.parse(source), {"_ours"}))


def test_only_compat_and_the_tracer_inspect_the_interpreter():
    trees = {path: tree for path, tree in SOURCES.items() if path.parent.name != "tracing"}
    assert not [path for path in trees for node in ast.walk(trees[path]) if getattr(node, "attr", "") in INSPECTION]


def test_without_the_private_names_each_job_is_right_or_says_what_it_lacks():
    script = Path(__file__).with_name("renamed.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

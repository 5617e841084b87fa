"""The package as users get it. The slow tests build it, and take their build tools from the package index."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from flatparams.cli import app

ROOT = Path(__file__).parent.parent
# What pip is given to install torch without Triton. Add an index here to get a build without CUDA.
OTHER_TORCH = os.environ.get("OTHER_TORCH", "torch==2.13.0").split()
MAIN_JOB = """
import sys, torch, flatparams as fp
assert fp.__file__.startswith(sys.prefix), fp.__file__
model, x = torch.nn.Linear(300, 300), torch.randn(2, 300)
flat, ema, before = fp.flatten(model), fp.EMA(model), model.weight.detach().clone()
model(x).sum().backward()
with flat.preserved():
    flat -= 0.5 * flat.grad
    torch.testing.assert_close(model.weight.data, before - 0.5 * model.weight.grad)
assert torch.equal(model.weight, before)
fp.optim.AdamW(model, ema=ema, max_grad_norm=1.0).step()
torch.testing.assert_close(fp.average([flat, ema.weights])["bias"], (model.bias.data + ema.weights["bias"]) / 2)
assert "cpu engine" in fp.rule(lambda p: p.mul_(2)).explain(flat)
torch.save(model.state_dict(), "model.pt")
"""


def run(*command, cwd=ROOT, env=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def test_importing_and_stepping_load_nothing_heavy():
    script = """
import sys, torch
before = set(sys.modules)
import flatparams as fp
print(*set(sys.modules) - before)
model = torch.nn.Linear(2, 2)
optimizer = fp.optim.AdamW(fp.flatten(model), ema=fp.EMA(model))
model(torch.ones(2)).sum().backward()
optimizer.step(), optimizer.zero_grad(), optimizer.load_state_dict(optimizer.state_dict())
print(*set(sys.modules) - before)
"""
    imported, stepped = (set(line.split()) for line in run(sys.executable, "-c", script).splitlines())
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"flatparams"}
    assert stepped.isdisjoint({"torch._dynamo", "torch.distributed.tensor", "triton", "sympy", "typer", "rich"})


@pytest.mark.parametrize("arguments", [["inspect"], ["average", "a", "b"]])
def test_the_installed_typer_and_click_notice_a_missing_argument(arguments):
    """This sets typer's floor: 0.16 passes None on with a current click."""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 2 and "Missing" in result.output


def environment(folder, borrow):
    """A new virtual environment's Python. With `borrow` it sees this one's packages, after its own."""
    run(sys.executable, "-m", "venv", folder)
    if borrow:
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    return folder / "bin/python"


def run_main_job(python, folder):
    """Outside the checkout, with no compiler or any other program on the path."""
    bare = {"PATH": str(python.parent)} | {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
    run(python, "-c", MAIN_JOB, cwd=folder, env=bare)
    examples = re.findall(r"^```python\n(.*?)^```$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
    assert len(examples) == 3
    (folder / "readme.py").write_text("\n".join(examples))
    run(python, "readme.py", cwd=folder, env=bare)
    run("flatparams", "average", "model.pt", "model.pt", "-o", "mean.safetensors", cwd=folder, env=bare)
    assert "weight" in run("flatparams", "inspect", "mean.safetensors", cwd=folder, env=bare)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which shows that the sdist is complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-c", f"from scikit_build_core.build import build_sdist; build_sdist({str(folder)!r})")
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc"))]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_runs_without_a_compiler(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"flatparams", "flatparams_command"}
    assert {"flatparams/py.typed", "flatparams/_runtime.pyi", "flatparams/kernels/cpu/engine.py"} <= set(names)
    python = environment(tmp_path / "venv", borrow=True)
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wheel, cwd=tmp_path)
    run_main_job(python, tmp_path)


@pytest.mark.slow
def test_a_git_url_installs_the_last_commit(tmp_path):
    python = environment(tmp_path / "venv", borrow=True)
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    run_main_job(python, tmp_path)


@pytest.mark.slow
def test_the_wheel_passes_the_tests_on_another_torch_without_triton(wheel, tmp_path):
    """Only the declared dependencies are there, so the tests that need other packages skip."""
    python = environment(tmp_path / "venv", borrow=False)
    run(python, "-m", "pip", "install", *OTHER_TORCH, cwd=tmp_path)
    run(python, "-m", "pip", "install", wheel, "hypothesis", "matplotlib", "pytest", "pytest-benchmark", cwd=tmp_path)
    run(python, "-m", "pip", "uninstall", "--yes", "triton", cwd=tmp_path)
    run_main_job(python, tmp_path)
    for name in ("tests", "bench", "examples", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    # One reads the source tree, and the other builds the benchmarks, whose peers need torchvision.
    ignored = ["--ignore=tests/test_imports.py", "--ignore=tests/kernels/test_machine_code.py"]
    run(python, "-m", "pytest", "-q", "tests", *ignored, cwd=tmp_path)

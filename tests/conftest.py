import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import INTERPRETED, Target

import flatparams as fp

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("EXAMPLES", 8 if INTERPRETED else 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and not INTERPRETED else ["cpu"]
TARGETS = (
    {"triton": Target("triton", "cpu")}
    if INTERPRETED
    else {"cpu": Target("auto", "cpu"), "eager": Target("eager", "cpu")}
)
if "cuda" in DEVICES:
    TARGETS["cuda"] = Target("auto", "cuda")
FORCED = ["avx2", "baseline"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not INTERPRETED else []


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device that is present."""
    return request.param


@pytest.fixture
def on(request, monkeypatch):
    """Each engine in turn; the value is the device that it runs on."""
    target = TARGETS.get(request.param, Target("auto", "cpu"))
    if request.param in FORCED:
        monkeypatch.setenv("FLATPARAMS_CPU", request.param)
    with fp.engine(target.engine):
        yield target.device


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        # The engines' own suite also runs with older instruction sets.
        forced = FORCED if metafunc.module.__name__ == "test_engines" else []
        metafunc.parametrize("on", [*TARGETS, *forced], indirect=True)


@pytest.fixture(autouse=True, scope="module")
def few_live_objects():
    """A collection, or a search for what shares a parameter's memory, would walk all the libraries' objects."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.engines)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))

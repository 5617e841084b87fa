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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device that is present."""
    return request.param


@pytest.fixture(params=TARGETS)
def on(request):
    """Each engine in turn; the value is the device that it runs on."""
    target = TARGETS[request.param]
    with fp.engine(target.engine):
        yield target.device


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.engines)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))

"""What the training stacks' tests compare with: the same run with nothing of this library in it."""

import re
from pathlib import Path

from support import assert_near, state_of


class PlainEMA:
    def __init__(self, model, decay):
        self.model, self.decay, self.average = model, decay, state_of(model)

    def update(self):
        for name, value in self.model.state_dict().items():
            floating = value.is_floating_point()
            self.average[name] = self.average[name].to(value).lerp(value, 1 - self.decay) if floating else value.clone()


def examples_in(page):
    """The code of a docs page that needs a stack around it, and so is fenced as `py`."""
    text = (Path(__file__).parent.parent / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def whole(tensors):
    """A module's or a Vector's state dict, with each DTensor gathered."""
    tensors = tensors.state_dict() if hasattr(tensors, "state_dict") else tensors
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in tensors.items()}


def assert_all_near(actual, expected, steps=1):
    actual, expected = whole(actual), whole(expected)
    assert actual.keys() == expected.keys()
    for name in actual:
        assert_near(actual[name], expected[name], steps=steps)

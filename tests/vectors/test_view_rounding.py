"""Small in-place updates to the 16-bit tensors that Vectors hand out add up."""

import pytest
import torch
from support import assert_same, bag

import flatparams as fp

STEP = 2.0**-10  # an eighth of bfloat16's spacing above 1


def small(t):
    return torch.full(t.shape, STEP)


def through_a_copy(t):
    t[torch.arange(len(t))] += STEP


UPDATES = {
    "number": lambda t: t.__iadd__(STEP),
    "tensor": lambda t: t.sub_(small(t).bfloat16(), alpha=-1),
    "broadcast": lambda t: t.add_(torch.full((1,), STEP)),
    "mul_": lambda t: t.mul_(1 + STEP),
    "div_": lambda t: t.__itruediv__(torch.tensor(1 / (1 + STEP))),
    "lerp_": lambda t: t.lerp_(t + 1, STEP),
    "addcdiv_": lambda t: t.addcdiv_(small(t), small(t), value=STEP),
    "addcmul_": lambda t: t.addcmul_(t, t.reciprocal(), value=STEP),
    "out": lambda t: torch.add(t, STEP, out=t),
    "foreach": lambda t: torch._foreach_add_([t], [small(t)]),
    "slices": lambda t: (t[::2].add_(STEP), t.data[1::2].add_(STEP)),
    "index_add_": lambda t: t.index_add_(0, torch.arange(len(t)), small(t).bfloat16()),
    "advanced index": through_a_copy,
}
VIEWS = {
    "flat.tensor": lambda flat: flat.tensor,
    "flat[name]": lambda flat: flat["0"],
    "clone.tensor": lambda flat: flat.clone().tensor,
    "clone[name]": lambda flat: flat.clone()["0"],
    "grad.tensor": lambda flat: flat.grad.fill_(1).tensor,
    "grad[name]": lambda flat: flat.grad.fill_(1)["0"],
    "row": lambda flat: fp.Ensemble([bag((4096,), dtype=torch.bfloat16) for _ in range(2)]).tensor[1].fill_(1),
}
CASES = [*((view, "number") for view in VIEWS), *(("flat.tensor", update) for update in list(UPDATES)[1:])]


@pytest.mark.parametrize(("view", "update"), CASES)
def test_small_updates_add_up(view, update):
    tensor = VIEWS[view](fp.flatten(bag((4096,), dtype=torch.bfloat16)).fill_(1))
    for _ in range(32):
        UPDATES[update](tensor)
    # The mean's standard error is 2e-4, and an element stays at 1 with probability 0.014.
    assert tensor.double().mean().item() == pytest.approx(1 + 32 * STEP, abs=1.5e-3)
    assert (tensor == 1).double().mean() < 0.05


def test_exact_results_copies_and_errors_are_torchs():
    model = bag((4, 3), dtype=torch.bfloat16)
    flat = fp.flatten(model).fill_(4)
    flat["0"] += torch.tensor([1, 2, 3])
    flat["0"].div_(2, rounding_mode="floor")
    flat["0"][0] = 1 + STEP
    assert_same(model[0].data, torch.tensor([[1, 1, 1]] + [[2, 3, 3]] * 3, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="must match"):
        flat.tensor += torch.ones(5)
    loss = model[0].square().sum()
    flat.tensor += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()

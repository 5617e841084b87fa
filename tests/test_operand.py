import pytest
import torch
from support import Tied, assert_same, bag, bytecodes, give_gradients, state_of

import flatparams as fp


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_tied_state_dict_costs_no_python_for_each_tensor(keep_vars):
    counts = []
    for size in (3, 40):
        model = bag(*[(2,)] * size)
        model.append(model[0])
        vector, state = fp.Vector(model), model.state_dict(keep_vars=keep_vars)
        vector.add_(state).add_(state)
        counts.append(bytecodes(lambda: vector.add_(state)))  # noqa: B023
    assert counts[0] == counts[1]


@pytest.mark.parametrize("keep_vars", [False, True])
def test_tied_and_untied_state_dicts_with_the_same_keys_take_turns(keep_vars):
    untied = {name: torch.randn_like(value) for name, value in Tied().state_dict().items()}
    for _ in range(2):
        tied, source, out = Tied(), Tied(), {name: value.clone() for name, value in untied.items()}
        fp.average([state_of(source)], out=tied.state_dict(keep_vars=keep_vars))
        assert_same(tied, source)
        assert_same(fp.average([untied], out=out), untied)


def test_gradients_are_found_after_the_model_changes_dtype():
    flat = fp.flatten(model := bag((2,)))
    flat.grad.sum()
    give_gradients(model.double())
    assert_same(flat.grad[flat.index({"0": slice(None)})], model[0].grad)


def test_one_dimensional_operands_of_different_kinds_take_turns():
    vector, values = fp.Vector(bag((2,), (1,))), torch.tensor([1.0, 2.0, 3.0])
    for given in (values, torch._neg_view(values), values, values.double(), values.clone().requires_grad_(), values):
        assert vector.load_vector(given).to_vector().tolist() == given.tolist()
    with pytest.raises(ValueError, match="got shape"):
        vector.load_vector(values[:2])


def test_a_view_that_was_put_in_a_graph_is_not_handed_out_again():
    vector = fp.Vector(bag((2,))).zero_()
    for _ in range(3):
        vector["0"].add_(torch.ones(2, requires_grad=True))
    assert vector["0"].grad_fn is None and vector["0"].tolist() == [3, 3]

"""`flat.grad`."""

import weakref

import pytest
import torch
from support import assert_near, assert_same, bag, give_gradients, mlp
from torch import nn
from zoo import joined, overlapping, trainable, zoo

import flatparams as fp


def present(model):
    return [parameter.grad is not None for parameter in model.parameters()]


def test_gradients_are_read_where_they_lie_and_pair_by_logical_index(device):
    model = bag((3, 4), (5,), (2, 2), (2,), device=device)
    given = [torch.randn(4, 3, device=device).T, torch.randn(10, device=device)[1::2], None]
    given.append(torch.ones((), device=device).expand(2))
    for parameter, gradient in zip(model, given):
        parameter.grad = gradient
    flat = fp.flatten(model)
    start, dense = flat.to_vector(), torch.cat([given[0].flatten(), given[1], torch.zeros(4, device=device), given[3]])
    assert_same(flat.grad.to_vector(), dense)
    assert_near(flat.grad.norm(), dense.norm())
    assert_same((flat.grad + 1).to_vector(), dense + 1)
    assert_near(flat.add_(flat.grad, alpha=-0.1).to_vector(), start - 0.1 * dense)
    assert all(parameter.grad is gradient for parameter, gradient in zip(model, given))
    flat.grad *= 2
    assert_same(flat.grad.to_vector(), 2 * dense)


def test_a_sparse_gradient_is_read_and_never_written():
    model = nn.Embedding(5, 2, sparse=True)
    flat = fp.flatten(model).zero_()
    model(torch.tensor([1, 1, 3])).sum().backward()
    assert flat.add_(flat.grad)["weight"][:, 0].tolist() == [0, 2, 0, 1, 0]
    with pytest.raises(ValueError, match="'weight' is sparse"):
        flat.grad *= 2


def test_memory_that_parameters_share_has_the_sum_of_their_gradients():
    model = overlapping()
    flat = fp.flatten(model).zero_()
    (model.low.sum() + 2 * model.high.sum() + 4 * model.turned.sum()).backward()
    assert flat.add_(flat.grad).tensor.tolist() == [5] * 4 + [7] * 2 + [2] * 4 + [0] * 3


WRITES = {
    "method": lambda flat: flat.grad.add_(1),
    "assignment": lambda flat: setattr(flat, "grad", torch.ones(flat.numel())),
    "tensor": lambda flat: flat.grad.tensor.add_(1),
    "tensor assignment": lambda flat: setattr(flat.grad, "tensor", torch.ones(flat.numel())),
    "name": lambda flat: [flat.grad[name].add_(1) for name in flat.names],
    "name assignment": lambda flat: [flat.grad.__setitem__(name, 1) for name in flat.names],
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("some", [False, True])
def test_writing_creates_missing_gradients_and_reading_does_not(write, some):
    model = mlp()
    flat = fp.flatten(model)
    model[0].bias.grad = torch.zeros(8) if some else None
    for read in (flat.grad.to_vector(), flat.grad.tensor, flat.grad["2.bias"], flat.grad.state_dict()["2.bias"]):
        assert not read.any()
    assert present(model) == [False, some, False, False]
    WRITES[write](flat)
    assert all(parameter.grad.eq(1).all() for parameter in model.parameters())
    flat.grad = None
    assert not any(present(model)) and not flat.grad.tensor.any()


def test_tensor_packs_the_gradients_as_the_weights_are(device):
    model = zoo(device=device)
    flat = fp.flatten(model)
    give_gradients(model)
    expected = joined(trainable(model)) - 3 * flat.grad.to_vector()
    held = flat.grad.tensor
    assert flat.grad.tensor.data_ptr() == held.data_ptr() == model.scale.grad.data_ptr()
    flat.grad.tensor *= 2
    held *= 1.5
    flat.tensor -= flat.grad.tensor
    assert_near(flat.to_vector(), expected, scale=8)


def test_backward_accumulates_into_a_packed_tensor_with_an_unused_parameter():
    model = bag((2,), (2,))
    flat = fp.flatten(model)
    model[0].sum().backward()
    held = flat.grad.tensor
    model[0].sum().backward()
    held /= flat.grad.tensor.max()
    assert model[0].grad.tolist() == [1, 1]


def test_the_last_steps_tensor_is_left_alone_and_freed_by_zero_grad():
    model = bag((2,))
    flat, kept = fp.flatten(model), []
    for step in (1, 2):
        model.zero_grad()
        (step * model[0].sum()).backward()
        kept.append(flat.grad.tensor)
    assert [each.tolist() for each in kept] == [[1, 1], [2, 2]]
    memory = weakref.ref(kept.pop().untyped_storage())
    model.zero_grad()
    assert memory() is None


def test_a_tensor_taken_before_the_first_backward_does_not_pass_for_the_gradient():
    model = nn.Linear(2, 1)
    flat = fp.flatten(model)
    early = flat.grad.tensor
    assert early.sum() == 0
    model(torch.ones(2)).backward()
    with pytest.raises(RuntimeError, match="Take it after backward"):
        flat.tensor -= 0.1 * early
    with pytest.raises(RuntimeError, match="Take it after backward"):
        flat -= early

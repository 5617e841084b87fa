import subprocess
import sys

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


def test_this_torch_lets_the_runtime_read_tensors_directly():
    """If not, all still works, more slowly: csrc/shortcut.cpp must learn where the fields have moved to."""
    assert fp._runtime.HAS_SHORTCUT


def test_the_shortcut_is_found_in_any_mode_and_leaves_that_mode_alone():
    program = """import torch
with torch.inference_mode():
    import flatparams
    assert flatparams._runtime.HAS_SHORTCUT and torch.is_inference_mode_enabled() and not torch.is_grad_enabled()"""
    subprocess.run([sys.executable, "-c", program], check=True)


CHANGES = {
    "moved": lambda p: p.set_(p.clone()),
    "shifted": lambda p: p.set_(p.untyped_storage(), 1, p.shape, p.stride()),
    "transposed": lambda p: p.t_(),
    "retyped": lambda p: setattr(p, "data", p.view(torch.int32)),
    "negated": lambda p: torch._C._set_neg(p, True),
    "swapped": lambda p: torch.utils.swap_tensors(p, torch.ones(3, 3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changes_in_place_between_calls_is_read_as_it_is_now(change):
    tensor, out = torch.arange(10.0).as_strided((3, 3), (3, 1)).detach(), fp.Vector(bag((3, 3)))
    for _ in range(3):
        out.copy_({"0": tensor})
    CHANGES[change](tensor)
    assert_same(out.copy_({"0": tensor})["0"], tensor.resolve_neg().float())


def test_a_write_leaves_a_lazy_clone_alone_and_counts_one_version():
    model = bag((5,))
    for _ in range(3):
        fp.average([model], weights=[2], normalize=False, out=model)
    clone, expected, version = torch._lazy_clone(model[0].detach()), model[0].detach().clone(), model[0]._version
    fp.average([model], weights=[2], normalize=False, out=model)
    assert_same(clone, expected)
    assert_same(model[0].detach(), 2 * expected)
    assert model[0]._version == version + 1


def test_a_storage_that_shrank_is_refused():
    tensor, out = torch.ones(1000), fp.Vector(bag((1000,)))
    out.copy_({"0": tensor}).copy_({"0": tensor})
    tensor.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed"):
        out.copy_({"0": tensor})


def test_a_view_that_was_put_in_a_graph_is_not_handed_out_again():
    vector = fp.Vector(bag((2,))).zero_()
    for _ in range(3):
        vector["0"].add_(torch.ones(2, requires_grad=True))
    assert vector["0"].grad_fn is None and vector["0"].tolist() == [3, 3]


def test_a_guard_sees_an_attribute_change_however_python_has_specialised_the_assignment():
    def assign(target, value):
        target.setting = value

    class Plain:
        pass

    for target in (Plain(), torch.nn.Identity()):
        for value in range(1000, 1100):
            assign(target, None)
            guards = [
                fp._runtime.Guard([vars(target)], [], None),
                fp._runtime.Guard([], [(vars(target), ["setting"])], None),
            ]
            assert all(guard.holds() for guard in guards)
            assign(target, value)
            assert not any(guard.holds() for guard in guards)

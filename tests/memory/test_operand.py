import collections
import os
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


def test_the_runtime_reads_tensors_directly_unless_told_not_to():
    """If it cannot, all still works, more slowly: csrc/shortcut.cpp must learn where the fields have moved to."""
    assert fp._runtime.HAS_SHORTCUT is (os.environ.get("FLATPARAMS_SHORTCUT") != "0")


# Each case loads the runtime in a forked process, since importing torch takes seconds.
IMPORTS = """
import os, sys, torch

def without(owner, name):
    def gone(self):
        raise AttributeError(name)
    setattr(owner, name, property(gone)) if isinstance(owner, type) else delattr(owner, name)

def rename_increment_version():
    private = torch._C._increment_version
    torch.autograd.graph.increment_version = lambda given: private([given] if torch.is_tensor(given) else given)
    del torch._C._increment_version

def attempt(change):
    undo = change()
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    try:
        import flatparams as fp
    except ImportError as error:
        return error
    assert modes == (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
    with torch.inference_mode(False), fp.engine("eager"):
        tensor = torch.zeros(3)
        fp.average([{"w": torch.ones(3)}, {"w": torch.full((3,), 2.0)}], out={"w": tensor})
        assert tensor.tolist() == [1.5] * 3 and tensor._version > 0
    return fp._runtime.HAS_SHORTCUT

def inference():
    mode = torch.inference_mode()
    mode.__enter__()
    return mode

os.environ.pop("FLATPARAMS_SHORTCUT", None)
for change in sys.argv[1:]:
    if not os.fork():
        print(attempt(lambda: eval(change)), flush=True)
        os._exit(0)
    if status := os.wait()[1]:
        print("status", status, flush=True)
"""
OUTCOMES = {
    "inference()": "True",
    "os.environ.update(FLATPARAMS_SHORTCUT='0')": "False",
    "os.environ.update(FLATPARAMS_SHORTCUT='no')": "FLATPARAMS_SHORTCUT is 'no'; it takes '0' or '1'.",
    "rename_increment_version()": "True",
    "without(torch, '_lazy_clone')": "False",
    "without(torch.Tensor, '_cdata')": "False",
    # Words that the objects do hold, and that are no addresses.
    "setattr(torch.Tensor, '_cdata', 0)": "False",
    "setattr(torch.UntypedStorage, '_cdata', 0)": "False",
}


def test_the_import_survives_any_mode_a_renamed_function_and_a_wrong_guess():
    result = subprocess.run([sys.executable, "-c", IMPORTS, *OUTCOMES], capture_output=True, text=True, check=True)
    assert dict(zip(OUTCOMES, result.stdout.splitlines())) == OUTCOMES, result.stderr


def test_a_shard_is_found_through_the_public_method_if_the_private_attribute_is_gone():
    class Sharded:
        def to_local(self):
            return part

    part, runtime = torch.ones(3), fp._runtime
    forms = runtime.Forms([(runtime.SHARD, runtime.dtype_code(part), 4, 1, 0, (3,), (1,))])
    found, replaced = (runtime.Table(forms, (each,), False, None, bool, [], True) for each in (Sharded(), part))
    assert found.refresh() and found.pointers == [part.data_ptr()]
    assert not replaced.refresh()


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


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def test_a_step_whose_checks_threads_share_follows_moved_weights_and_state(two_threads):
    models = [bag(*[(256,)] * 300), bag(*[(256,)] * 300)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = fp.optim.AdamW(models[0].parameters(), 0.1), torch.optim.AdamW(models[1].parameters(), 0.1, fused=True)
    give_gradients(*models)
    for step in range(6):
        for model, optimizer in zip(models, optimizers):
            if step == 2:
                model[299].data = torch.ones(256)
            if step == 4:
                optimizer.state[model[150]]["exp_avg"].data = torch.ones(256)
            optimizer.step()
    torch.testing.assert_close(*(list(model) for model in models))


@pytest.mark.parametrize("change", [*CHANGES, "replaced"])
def test_one_change_among_enough_tensors_for_threads_to_check_is_noticed(change, two_threads):
    others = (torch.ones(3, 3),) * 9000
    forms = fp._runtime.Forms([(fp._runtime.DIRECT, fp._runtime.dtype_code(others[0]), 4, 1, 0, (3, 3), (3, 1))] * 9001)
    for at in (0, 4321, 9000):
        tensor = torch.arange(10.0).as_strided((3, 3), (3, 1)).detach()
        dicts = [{"w": each} for each in (*others[:20], tensor, *others[:20])]
        tensors, guard = (*others[:at], tensor, *others[at:]), fp._runtime.Guard(dicts, [], None)
        table = fp._runtime.Table(forms, tensors, False, guard, bool, [], True)
        assert table.refresh() and table.refresh()
        dicts[20].update(w=others[0]) if change == "replaced" else CHANGES[change](tensor)
        assert not table.refresh()


def test_gradients_are_read_as_python_would_read_them(monkeypatch):
    flat = fp.flatten(model := bag(*[(2,)] * 70))
    sum(each.sum() for each in model).backward()
    assert flat.grad.sum() == flat.grad.sum() == 140
    model[3].grad, model[69].grad = None, torch.full((2,), 5.0)
    assert flat.grad.sum() == 146
    patched = torch.full((2,), 3.0)
    monkeypatch.setattr(torch.nn.Parameter, "grad", property(lambda _: patched), raising=False)
    assert flat.grad.sum() == 420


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


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "write", ["d['a'] = 2", "d['b'] = 1", "del d['a']", "d.pop('a')", "d.popitem()", "d.clear()", "d |= {'a': 2}"]
)
def test_a_guard_sees_every_kind_of_write_to_a_dict(kind, write):
    exec(f"def change(d): {write}", scope := {})
    for _ in range(100):
        watched = kind(a=1)
        guard = fp._runtime.Guard([watched], [], None)
        watched["a"] = 1
        assert guard.holds() and guard.holds()
        scope["change"](watched)
        assert not guard.holds() and not guard.holds()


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


def test_the_runtime_reads_requires_grad_as_python_does():
    class Own(torch.nn.Parameter):
        pass

    kinds = (torch.nn.Parameter, Own, lambda data, flag: data.requires_grad_(flag), lambda data, flag: data)
    leaves = tuple(kinds[at % 4](torch.ones(1), at % 3 == 0) for at in range(150))
    for leaf in leaves[::7]:
        leaf.requires_grad_(not leaf.requires_grad)
    assert list(fp._runtime.trained(leaves)) == [leaf.requires_grad for leaf in leaves]

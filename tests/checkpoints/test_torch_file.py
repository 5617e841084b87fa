import argparse
import collections
import dataclasses
import enum
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from files import mean, refused, save, save_all, states
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import Tied, assert_same, convnet
from torch.utils._pytree import tree_leaves, tree_map

import flatparams as fp

SAVING = {"zip": {}, "old": {"_use_new_zipfile_serialization": False}, "protocol 5": {"pickle_protocol": 5}}


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Mode(enum.Enum):
    MIN = 1


class Settings(dict):
    pass


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int

    class Inner:
        pass


def set_value(target, value):
    target.value = value


class SetAside:
    """Its state is set by a call whose result the pickle discards."""

    def __reduce__(self):
        return SetAside, (), 7, None, None, set_value

    def __repr__(self):
        return "SetAside()"


def trained(seed):
    torch.manual_seed(seed)
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(2, 3, 6, 6)).sum().backward()
    optimizer.step()
    return {
        "epoch": seed,
        "model_state_dict": model.state_dict(),
        "opt": optimizer.state_dict(),
        "schedule": scheduler.state_dict(),
        "loss": torch.tensor(0.5),
        "losses": torch.rand(5),
        "rng": torch.get_rng_state(),
    }


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_a_training_loops_file_keeps_its_nesting(tmp_path, options):
    contents = [trained(1), trained(2)]
    paths = [save(each, tmp_path / f"{n}.PTH", **options) for n, each in enumerate(contents)]
    summary = fp.checkpoints.average(paths, tmp_path / "out")
    for loaded in (torch.load(summary.path), torch.load(summary.path, mmap=True)):
        weights = loaded.pop("model_state_dict")
        assert_same(weights, mean([each["model_state_dict"] for each in contents]))
        assert weights._metadata == contents[0]["model_state_dict"]._metadata
        assert repr(loaded) == repr({key: value for key, value in contents[0].items() if key != "model_state_dict"})
    assert all(tensor.data_ptr() % 64 == 0 for tensor in weights.values())
    assert zipfile.ZipFile(summary.path).testzip() is None
    assert "'losses'" in summary.notes[0]


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_pickled_objects_pass_through_and_are_not_run(tmp_path, options):
    contents = states(2)
    args = argparse.Namespace(arch="tiny", lr=[0.1], hook=Trap(tmp_path / "ran"), data=Path("a/b"))
    rest = {
        "best": np.float64(2.5),
        "cfg": Settings(mode=Mode.MIN, dtype=torch.bfloat16, tags={"x"}),
        Mode.MIN: b"\xff",
    }
    rest |= {"activation": torch.nn.Tanh(), "kind": torch.nn.GELU, "table": torch.eye(2).to_sparse(), "range": range(3)}
    rest |= {"seen": np.arange(6).reshape(2, 3).T, "queue": collections.deque([1, 2], 3), "pair": Pair(1, 2j)}
    rest |= {"counts": collections.defaultdict(list, a=[1]), "slots": Slotted(4), "set by a call": SetAside()}
    paths = [
        save({"model": each, "args": args, **rest}, tmp_path / f"{n}.pt", **options) for n, each in enumerate(contents)
    ]
    summary = fp.checkpoints.average(paths, tmp_path / "out.pt")
    assert sorted(tmp_path.iterdir()) == [*paths, summary.path]
    assert "were not run" in summary.notes[0] and "mkdir" in summary.notes[0]
    loaded = torch.load(summary.path, weights_only=False)
    assert_same(loaded.pop("model"), mean(contents))
    assert vars(loaded.pop("args")) == vars(args) | {"hook": None} and (tmp_path / "ran").is_dir()
    assert repr(loaded) == repr(rest) and type(loaded["cfg"]) is Settings
    assert loaded["set by a call"].value == 7


def test_the_name_of_a_nested_class_passes_through(tmp_path):
    path = save({"w": torch.ones(2), "kind": Slotted.Inner}, tmp_path / "in.pt", pickle_protocol=4)
    out = fp.checkpoints.average([path], tmp_path / "out.pt").path
    assert torch.load(out, weights_only=False)["kind"] is Slotted.Inner


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
@pytest.mark.filterwarnings("ignore:.*source code")
def test_a_pickled_module_is_averaged(tmp_path, options):
    models = [torch.nn.Sequential(convnet(), Tied(), torch.nn.GRU(2, 2)) for _ in range(2)]
    for model in models:
        model[0][0].bias.requires_grad_(False)
        model.register_buffer("cache", torch.randn(3), persistent=False)
    saved = [{"model": model, "optimizer": torch.optim.SGD(model.parameters())} for model in models]
    paths = [save(each, tmp_path / f"{n}.pt", **options) for n, each in enumerate(saved)]
    assert_same(dict(fp.checkpoints.open(paths[0])), models[0].state_dict())
    loaded = torch.load(fp.checkpoints.average(paths, tmp_path / "out.pt").path, weights_only=False)
    model = loaded["model"]
    assert_same(model.state_dict(), mean([each.state_dict() for each in models]))
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in models[0].parameters()]
    assert list(map(id, model.parameters())) == list(map(id, loaded["optimizer"].param_groups[0]["params"]))
    assert model[1].head.weight is model[1].embed.weight and torch.equal(model.cache, models[0].cache)


def test_a_tie_in_the_template_alone_is_undone(tmp_path):
    tied, untied = Tied(), Tied()
    untied.head.weight = torch.nn.Parameter(torch.randn(7, 4))
    for form in (lambda model: model, lambda model: model.state_dict()):
        paths = save_all([form(tied), form(untied)], tmp_path, ".pt")
        loaded = torch.load(fp.checkpoints.average(paths, tmp_path / "out.pt", force=True).path, weights_only=False)
        assert type(loaded) is type(form(tied))
        assert_same(loaded, mean([tied.state_dict(), untied.state_dict()]))


def test_a_module_that_is_used_twice_cannot_be_given_two_results(tmp_path):
    layer = torch.nn.Linear(2, 2)
    models = [torch.nn.Sequential(layer, layer), torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))]
    refused(save_all(models, tmp_path, ".pt"), tmp_path, "'0.weight' and '1.weight'", "Give that input first")


def test_torchscript_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(save({"w": torch.ones(1)}, tmp_path / "in.pt"), "a") as archive:
        archive.writestr("in/constants.pkl", pickle.dumps(()))
    refused([tmp_path / "in.pt"], tmp_path, "TorchScript", "torch.jit.load(path).state_dict()")


def test_a_bare_tensor(tmp_path):
    paths = save_all([torch.tensor([1.0, 2.0]), torch.tensor([3.0, 6.0])], tmp_path, ".pt")
    assert_same(torch.load(fp.checkpoints.average(paths, tmp_path / "out.pt").path), torch.tensor([2.0, 4.0]))


def test_every_set_of_weights_is_combined_and_no_optimizer(tmp_path):
    def saved(seed):
        state, (a, b, c) = trained(seed), states(3)
        averaged = {"model_state_dict": state["model_state_dict"], "log_alpha": torch.nn.Parameter(torch.randn(()))}
        averaged |= {"ema": {"shadow_params": [a["0.weight"], a["0.bias"]]}, "callbacks": {"EMA": {"weights": b}}}
        averaged |= {"optimizer_states": [{"ema": (c["0.weight"],)}]}
        return state | averaged | {"history": {"loss": torch.rand(seed + 2)}}, averaged

    (first, a), (second, b) = saved(1), saved(2)
    paths = save_all([first, second], tmp_path, ".pt")
    loaded = torch.load(fp.checkpoints.average(paths, tmp_path / "out.pt").path)
    expected = tree_map(lambda x, y: mean([{0: x}, {0: y}])[0], a, b)
    assert_same(tree_leaves({key: loaded[key] for key in a}), tree_leaves(expected))
    assert repr([loaded["opt"], loaded["history"]]) == repr([first["opt"], first["history"]])
    assert fp.checkpoints.open(paths[0]).keys() == first["model_state_dict"].keys()
    summary = fp.checkpoints.average(paths, tmp_path / "out.safetensors")
    assert_same(load_file(summary.path), expected["model_state_dict"])
    assert "further sets" in summary.notes[0]


def test_keys_choose_among_sets(tmp_path):
    contents = [dict(zip("abc", states(3))) for _ in range(2)]
    paths = save_all(contents, tmp_path, ".pt")
    summary = fp.checkpoints.average(paths, tmp_path / "out.pt", key=["a", "b"])
    assert_same(torch.load(summary.path), contents[0] | {key: mean([each[key] for each in contents]) for key in "ab"})
    assert "'c' are copied" in summary.notes[0]
    refused(paths, tmp_path, "'d'", "'a', 'b', 'c'", key=["a", "d"])
    with pytest.raises(ValueError, match="'a', 'b', 'c'. Choose with --key"):
        fp.checkpoints.average(paths, tmp_path / "out.safetensors")
    with pytest.raises(ValueError, match="several sets"):
        fp.checkpoints.open(paths[0])


def test_each_set_is_merged_against_a_base_that_has_one(tmp_path):
    base, *tuned = states(5)
    paths = save_all([base, {"raw": tuned[0], "ema": tuned[1]}, {"raw": tuned[2], "ema": tuned[3]}], tmp_path, ".pt")
    loaded = torch.load(fp.checkpoints.merge(paths[1:], tmp_path / "out.pt", base=paths[0]).path)
    assert_same(loaded["raw"], fp.merge(tuned[::2], base=base))
    assert_same(loaded["ema"], fp.merge(tuned[1::2], base=base))


def test_last_takes_all_else_from_the_newest(tmp_path):
    contents = [trained(seed) for seed in (9, 10, 11)]
    for each in contents:
        save(each, tmp_path / f"{each['epoch']}.tar")
    loaded = torch.load(fp.checkpoints.average(tmp_path, tmp_path / "mean", last=2).path)
    assert_same(loaded["model_state_dict"], mean([each["model_state_dict"] for each in contents[1:]]))
    assert loaded["epoch"] == 11 and repr(loaded["opt"]) == repr(contents[2]["opt"])


def test_a_key_reaches_any_depth_and_spares_bare_files(tmp_path):
    contents = states()
    nested = save({"nets": [{"G": contents[0], "D": contents[2]}]}, tmp_path / "gan.pt")
    inputs = [nested, save(contents[1], tmp_path / "bare.pt")]
    refused(inputs, tmp_path, "lacks 'nets.0.G.0.weight'")
    fp.checkpoints.average(inputs, tmp_path / "out.pt", key="nets.0.G")
    assert_same(torch.load(tmp_path / "out.pt"), {"nets": [{"G": mean(contents[:2]), "D": contents[2]}]})


def test_the_key_of_the_top_takes_every_model(tmp_path):
    a, b, c, d = states(4)
    paths = save_all([{"G": a, "D": b, "step": 1}, {"G": c, "D": d, "step": 2}], tmp_path, ".pt")
    fp.checkpoints.average(paths, tmp_path / "out.pt", key=".")
    assert_same(torch.load(tmp_path / "out.pt"), {"G": mean([a, c]), "D": mean([b, d]), "step": 1})


def test_one_dict_under_two_keys_changes_under_both(tmp_path):
    contents = states(2)
    paths = save_all([{"model": state, "state_dict": state} for state in contents], tmp_path, ".pt")
    assert not fp.checkpoints.average(paths, tmp_path / "out.pt").notes
    assert_same(torch.load(tmp_path / "out.pt"), {"model": mean(contents), "state_dict": mean(contents)})


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_every_kind_of_tensor_is_read_as_torch_reads_it(tmp_path, options):
    block = torch.randn(6, 5)
    noted = torch.ones(2)
    noted.note = "an attribute"
    state = {"view": block[2:, 1::2], "expanded": block[1].expand(3, 5), "parameter": torch.nn.Parameter(block[0])}
    state |= {"channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), "noted": noted}
    state |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(1.5).half(), "flags": torch.rand(3) > 0.5}
    state |= {"wide": torch.tensor([65535], dtype=torch.uint16), "é名": torch.ones(1).double()}
    path = save(state | {"layer._extra_state": {"scale": torch.ones(3), "name": "x"}}, tmp_path / "in.bin", **options)
    assert_same(dict(fp.checkpoints.open(path)), state)
    fp.checkpoints.average([path, path], tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), state)
    fp.checkpoints.average([path, path], tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded.pop("layer._extra_state")["name"] == "x"
    assert_same(loaded, state)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_any_range_of_a_strided_tensor(tmp_path_factory, shape, data):
    tensor = torch.randn(*shape, 2)[..., 1].permute(data.draw(st.permutations(range(len(shape)))))
    entry = fp.checkpoints.open(save({"w": tensor}, tmp_path_factory.mktemp("case") / "in.pt")).entries["w"]
    for start in range(0, tensor.numel(), 7):
        for stop in range(start, tensor.numel() + 1, 5):
            assert_same(entry.read(start, stop), tensor.flatten()[start:stop])


def test_a_saved_snapshot_is_a_checkpoint(tmp_path):
    model = convnet()
    assert_same(dict(fp.checkpoints.open(save(fp.flatten(model).snapshot(), tmp_path / "best.pt"))), model)


def test_files_without_plain_weights_are_refused(tmp_path):
    def check(contents, *words):
        refused([path := save(contents, tmp_path / "in.pt")], tmp_path, path, *words)

    check(torch.nn.ReLU(), "no dict of named tensors", "state_dict()")
    check([torch.ones(2)], "no dict of named tensors")
    check(trained(0)["opt"], "no dict of named tensors")
    check({"dense": torch.ones(2), "table": torch.eye(2).to_sparse()}, "'table'", "sparse")
    check({"dense": torch.ones(2), "later": torch.ones(2, device="meta")}, "'later'", "meta")
    deep = {}
    for _ in range(70):
        deep = {"inner": deep}
    check({"weight": torch.ones(2), "deep": deep}, "nested more than 64")
    (tmp_path / "in.pt").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    refused([tmp_path / "in.pt"], tmp_path, "not one that torch.save wrote")


def test_a_short_pickle_cannot_ask_for_much_memory(tmp_path):
    path, size = tmp_path / "in.pt", 1 << 28
    for opcode, width, cause in ((pickle.LONG_BINPUT, 4, "memo index"), (pickle.BYTEARRAY8, 8, "remain")):
        path.write_bytes(b"\x80\x05}" + opcode + size.to_bytes(width, "little") + b"....")
        refused([path], tmp_path, "damaged", cause)


@pytest.mark.parametrize("wrap", [pickle.TUPLE1, b"q\x000(h\x00t"], ids=["directly", "through the memo"])
def test_a_key_of_endlessly_nested_tuples_is_refused(tmp_path, wrap):
    (tmp_path / "in.pt").write_bytes(b"\x80\x02}N" + wrap * 1_000_000 + b"Ns.")
    refused([tmp_path / "in.pt"], tmp_path, "nested more than 64")


@pytest.mark.slow
def test_an_archive_beyond_four_gigabytes(tmp_path):
    state = {"large": torch.arange(7, dtype=torch.int64).expand(80_000_000, 7), "after": torch.randn(3)}
    loaded = torch.load(fp.checkpoints.average([save(state, tmp_path / "in.pt")], tmp_path / "out.pt").path, mmap=True)
    for found in (loaded, fp.checkpoints.open(tmp_path / "out.pt")):
        assert_same(found["large"][-2:], state["large"][-2:])
        assert_same(found["after"], state["after"])
        assert found["large"].data_ptr() % 64 == found["after"].data_ptr() % 64 == 0
    (tmp_path / "out.pt").unlink()


def test_shared_and_circular_containers_take_linear_time(tmp_path):
    shared, circle = [], collections.OrderedDict()
    for _ in range(50):
        shared = [shared, shared]
    circle["self"] = circle
    path = save({"model": {"w": torch.ones(2)}, "shared": shared, "circle": circle}, tmp_path / "in.pt")
    fp.checkpoints.average([path], tmp_path / "out.pt")
    assert (tmp_path / "out.pt").stat().st_size < 2000


@pytest.mark.parametrize("kind", ["zip", "old", "safetensors", "objects"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, kind):
    path = tmp_path / ("in.safetensors" if kind == "safetensors" else "in.pt")
    contents = {"mode": Mode.MIN, "model": torch.nn.Sequential(Tied())} if kind == "objects" else states(1)[0]
    whole = save(contents, path, **SAVING.get(kind, {})).read_bytes()
    chance = random.Random(0)
    for length in chance.sample(range(len(whole) - 1), 30):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{path.name}: .*(truncated|empty)"):
            fp.checkpoints.open(path)
    for _ in range(150):
        changed = bytearray(whole)
        changed[chance.randrange(2000 if kind == "objects" else 1000)] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            opened = dict(fp.checkpoints.open(path))
            if kind == "objects":
                out = fp.checkpoints.average([path], tmp_path / "out", force=True).path
                assert_same(dict(fp.checkpoints.open(out)), opened)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")


@pytest.mark.parametrize("key", ["scheduler_net", "optimizer_model", "learngate"])
def test_a_network_that_is_named_like_a_trainers_state_is_combined(tmp_path, key):
    runs = [{"model": state, key: torch.nn.Linear(2, 7).state_dict()} for state in states(2)]
    summary = fp.checkpoints.average(save_all(runs, tmp_path, ".pt"), tmp_path / "out.pt")
    assert_same(dict(torch.load(summary.path)[key]), mean([run[key] for run in runs]))
    assert not summary.notes


def test_what_may_be_an_optimizers_state_is_copied_with_a_note(tmp_path):
    runs = [{"model": state, "optimizer_momentum": other} for state, other in zip(states(2), states(2))]
    paths = save_all(runs, tmp_path, ".pt")
    summary = fp.checkpoints.average(paths, tmp_path / "out.pt")
    assert_same(torch.load(summary.path)["optimizer_momentum"], runs[0]["optimizer_momentum"])
    assert "'optimizer_momentum' are copied" in summary.notes[0]
    assert "'optimizer_momentum' are left out" in fp.checkpoints.average(paths, tmp_path / "out.safetensors").notes[0]

import json
import math

import pytest
import torch
from files import mean, refused, save, save_all, states
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_model
from support import FLOATS, Tied, assert_near, assert_same, convnet

import flatparams as fp
from flatparams.checkpoints import entries, streaming
from flatparams.merging.methods import METHODS


@pytest.fixture
def small_batches(monkeypatch):
    """Tensors of a few thousand elements are mapped and cut into pieces, as large ones are."""
    monkeypatch.setattr(streaming, "BATCH_BYTES", 20_000)
    monkeypatch.setattr(entries, "_MAPPED_BYTES", 1000)


def recipe_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["flatparams"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_mean_is_rounded_once(tmp_path, dtype):
    contents, weights = states(10, dtype), list(range(1, 11))
    fp.checkpoints.average(save_all(contents, tmp_path), tmp_path / "out", weights)
    found, expected = load_file(tmp_path / "out"), mean(contents, weights)
    assert_same(found, fp.average(contents, weights))
    for name, value in expected.items():
        (assert_near if dtype == torch.float64 else assert_same)(found[name], value)


@given(
    shapes=st.lists(st.lists(st.sampled_from([0, 1, 3, 17, 33]), max_size=3), min_size=1, max_size=5),
    suffixes=st.lists(st.sampled_from([".safetensors", ".pt"]), min_size=2, max_size=4),
    dtypes=st.lists(st.sampled_from([torch.float32, torch.bfloat16]), min_size=3, max_size=3),
)
def test_any_shapes_formats_and_strides(tmp_path_factory, small_batches, shapes, suffixes, dtypes):
    folder, (*inputs, output) = tmp_path_factory.mktemp("case"), suffixes
    contents = [
        {f"t{n}": torch.randn(shape).to(dtype) for n, shape in enumerate(shapes)} for _, dtype in zip(inputs, dtypes)
    ]
    paths = []
    for number, (state, suffix) in enumerate(zip(contents, inputs)):
        if suffix == ".pt":
            state = {name: t.transpose(0, -1).contiguous().transpose(0, -1) for name, t in state.items()}
        paths.append(save(state, folder / f"{number}{suffix}"))
    out = fp.checkpoints.average(paths, folder / f"out{output}").path
    assert_same(torch.load(out) if output == ".pt" else load_file(out), mean(contents))


def test_integers_keep_value_and_dtype(tmp_path):
    ids = {"position_ids": torch.tensor([[0, 2049, 2**53 + 1]]), "mask": torch.tensor([True, False, True])}
    contents = [state | ids for state in states(2)]
    fp.checkpoints.average(save_all(contents, tmp_path), tmp_path / "out", dtype="float16")
    assert_same(load_file(tmp_path / "out"), mean(contents, dtype=torch.float16))


def test_complex_weights(tmp_path, small_batches):
    a, b = (torch.randn(3000, dtype=torch.complex64) for _ in range(2))
    fp.checkpoints.average(save_all([{"z": a}, {"z": b}], tmp_path, ".pt"), tmp_path / "out", dtype=torch.float16)
    assert_same(torch.load(tmp_path / "out"), {"z": (a + b) / 2})


def test_weights_as_given(tmp_path):
    paths = save_all([{"w": torch.tensor([1.0])}, {"w": torch.tensor([4.0])}], tmp_path)
    refused(paths, tmp_path, "sum to zero", weights=[1, -1])
    refused(paths, tmp_path, "3 weights for 2", weights=[1, 2, 3])
    refused(paths, tmp_path, "int8", "bfloat16", dtype="int8")
    refused([], tmp_path, "empty")
    fp.checkpoints.average(paths, tmp_path / "out", [-1, 1], normalize=False)
    assert load_file(tmp_path / "out")["w"] == 3


@pytest.mark.parametrize("method", METHODS)
def test_merges_in_pieces_equal_merges_in_memory(tmp_path, small_batches, method):
    base, *tunes = (
        state | {"large": torch.randn(70, 101).bfloat16(), "next": torch.randn(4097).bfloat16()}
        for state in states(3, torch.bfloat16)
    )
    base_path, *paths = save_all([base, *tunes], tmp_path)
    options = {"t": 0.3, "weights": [0.7, 0.4], "density": [0.3, 0.5], "seed": 5}
    options, based = {key: options[key] for key in METHODS[method].options if key in options}, METHODS[method].based
    fp.checkpoints.merge(paths, tmp_path / "out", method=method, base=base_path if based else None, **options)
    assert_same(load_file(tmp_path / "out"), fp.merge(tunes, method=method, base=base if based else None, **options))


def test_only_integers_may_be_in_the_base_alone(tmp_path):
    base, tune = states(2)
    ids = torch.arange(3)
    path, *bases = save_all([tune, base | {"ids": ids}, base | {"ids": ids.float()}], tmp_path)
    with pytest.raises(ValueError, match="lacks 'ids'"):
        fp.checkpoints.merge([path], tmp_path / "out", base=bases[1])
    fp.checkpoints.merge([path], tmp_path / "out", base=bases[0])
    assert_same(load_file(tmp_path / "out"), fp.merge([tune], base=base))


def test_the_recipe_repeats_a_random_merge(tmp_path):
    base, *paths = (save(state, tmp_path / f"run{n}" / "model.safetensors") for n, state in enumerate(states()))
    summary = fp.checkpoints.merge(paths, tmp_path / "first", "dare", base=base, density=0.5)
    recipe = recipe_of(tmp_path / "first")
    assert recipe == summary.recipe
    assert (recipe["format"], recipe["method"], recipe["density"]) == (1, "dare", 0.5)
    assert [recipe["base"], *recipe["inputs"]] == [f"run{n}/model.safetensors" for n in range(3)]
    fp.checkpoints.merge(paths, tmp_path / "again", "dare", base=base, density=0.5, seed=recipe["seed"])
    assert (tmp_path / "first").read_bytes() == (tmp_path / "again").read_bytes()


def test_tied_weights_stay_equal_under_random_merges(tmp_path):
    models = [Tied() for _ in range(3)]
    base, *paths = save_all([model.state_dict() for model in models], tmp_path, ".pt")
    expected = fp.merge(models[1:], method="dare", base=models[0], seed=1)
    for out in ("out.pt", "out.safetensors"):
        fp.checkpoints.merge(paths, tmp_path / out, "dare", base=base, seed=1)
        assert_same(dict(fp.checkpoints.open(tmp_path / out)), expected)
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()


def test_a_tie_that_one_file_stores_once(tmp_path):
    tied, untied = Tied(), Tied()
    untied.head.weight = torch.nn.Parameter(torch.randn(7, 4))
    save_model(tied, tmp_path / "tied.safetensors")
    fp.checkpoints.average(
        [tmp_path / "tied.safetensors", save(untied.state_dict(), tmp_path / "b.pt")], tmp_path / "out"
    )
    assert_same(load_file(tmp_path / "out"), mean([tied.state_dict(), untied.state_dict()]))


def test_wrapper_prefixes_in_some_inputs(tmp_path):
    contents = states()
    prefixes = ("", "module.", "_orig_mod.")
    renamed = [{prefix + name: value for name, value in state.items()} for prefix, state in zip(prefixes, contents)]
    paths = save_all(renamed, tmp_path)
    fp.checkpoints.average(paths, tmp_path / "out")
    assert_same(load_file(tmp_path / "out"), mean(contents))
    fp.checkpoints.average(paths[1:], tmp_path / "wrapped")
    assert load_file(tmp_path / "wrapped").keys() == renamed[1].keys()


def test_mismatches_are_refused(tmp_path):
    rest = {"bias": torch.ones(2)}
    a, b, c, d = save_all(
        [
            rest | {"embed": torch.ones(4, 2)},
            rest | {"embed": torch.ones(6, 2)},
            rest,
            rest | {"embed": torch.ones(4, 2).int()},
        ],
        tmp_path,
    )
    refused([a, b], tmp_path, "'embed'", a, b, "(4, 2)", "(6, 2)")
    refused([a, c], tmp_path, "'embed'", a, c, "(4, 2)")
    refused([c, a], tmp_path, "'embed'", a, c, "(4, 2)")
    refused([a, d], tmp_path, "'embed'", a, d, "float32", "int32")


@pytest.mark.parametrize(
    "packed",
    [
        {"q.qweight": torch.ones(2, 8, dtype=torch.int32), "q.scales": torch.ones(1, 8)},
        {"q.weight": torch.ones(8, 1, dtype=torch.uint8), "q.weight.absmax": torch.ones(1)},
        {"q.weight": torch.ones(8, 1).bfloat16(), "q.weight.quant_state.bitsandbytes__nf4": torch.ones(9).byte()},
        {"q.weight": torch.ones(4, 4, dtype=torch.int8), "q.SCB": torch.ones(4)},
        {"q.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "q.weight_scale": torch.ones(())},
        {"experts.down_proj_blocks": torch.ones(2, 4, dtype=torch.uint8), "bias": torch.ones(2)},
    ],
    ids=["gptq", "nf4", "nf4 stored as bf16", "int8", "scaled fp8", "mxfp4"],
)
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_packed_weights_are_refused(tmp_path, packed, suffix):
    paths = save_all([packed, packed], tmp_path, suffix)
    refused(paths, tmp_path, paths[0], "Packed weights cannot be averaged")
    assert len(fp.checkpoints.inspect(paths[0])["tensors"]) == 2


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_diverged_input_is_refused(tmp_path, small_batches, bad):
    contents = [state | {"large": torch.randn(9000)} for state in states()]
    contents[1]["large"][8999] = bad
    paths = save_all(contents, tmp_path)
    refused(paths, tmp_path, paths[1], "'large'", "NaN" if math.isnan(bad) else "infinity", weights=[1, 0, 1])
    for method in ("ties", "dare"):
        with pytest.raises(ValueError, match="in1.safetensors: 'large' holds"):
            fp.checkpoints.merge(paths[1:], tmp_path / "out", method, base=paths[0], density=0.01)
    assert sorted(tmp_path.iterdir()) == paths


def test_values_that_every_input_has_need_not_be_finite(tmp_path):
    contents = [{"mask": torch.tensor([-math.inf, math.nan, value])} for value in (1.0, 3.0)]
    fp.checkpoints.average(save_all(contents, tmp_path), tmp_path / "out")
    assert_same(load_file(tmp_path / "out"), mean(contents))


def test_a_narrower_dtype_must_hold_the_result(tmp_path):
    paths = save_all([{"w": torch.tensor([1.0, 1e5])}] * 2, tmp_path)
    refused(paths, tmp_path, "'w'", "float16", "--dtype", dtype="fp16")


def test_an_opened_checkpoint_is_a_source(tmp_path, device, small_batches):
    contents = states()
    paths = [save(contents[0], tmp_path / "a.safetensors"), save({"model": contents[1]}, tmp_path / "b.pt")]
    a, b = map(fp.checkpoints.open, paths)
    assert_same(fp.average([a, b, contents[2]]), mean(contents))
    assert_same(
        fp.merge([a, b], method="ties", base=contents[2]), fp.merge(contents[:2], method="ties", base=contents[2])
    )
    model = convnet().to(device)
    fp.flatten(model, buffers=True).copy_(b)
    assert_same(model, contents[1])
    model.load_state_dict(a)
    assert_same(model, contents[0])
    a["0.weight"].zero_()
    assert_same(load_file(paths[0]), contents[0])


def test_progress_reaches_its_total(tmp_path, small_batches):
    calls = []
    paths = save_all([{"a": torch.ones(9000), "b": torch.ones(5)}] * 2, tmp_path)
    fp.checkpoints.average(paths, tmp_path / "out", progress=lambda *call: calls.append(call))
    assert len(calls) > 3 and calls == sorted(calls) and calls[-1] == (9005, 9005)


def test_an_input_that_is_saved_again_meanwhile_is_refused(tmp_path, small_batches):
    paths = save_all([{"a": torch.ones(9000)}] * 2, tmp_path)
    with pytest.raises(ValueError, match="in1.safetensors: it changed"):
        fp.checkpoints.average(paths, tmp_path / "out", progress=lambda *_: save({"a": torch.ones(9)}, paths[1]))
    assert sorted(tmp_path.iterdir()) == paths

import cProfile
import pstats

import pytest
import torch
from files import mean, refused, save, save_all, states
from safetensors.torch import load_file
from support import Tied, assert_same

import flatparams as fp
from flatparams.checkpoints import pairing


def averaged(contents, folder, suffix=".pt", **options):
    out = fp.checkpoints.average(save_all(contents, folder, suffix), folder / "out", force=True, **options).path
    return torch.load(out) if suffix == ".pt" else load_file(out)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("holders", [(0,), (1,), (0, 2), (1, 2)])
def test_weights_that_only_some_inputs_have(tmp_path, suffix, holders):
    shared, weights = states(), [1, 2, 5]
    extra = {at: {"model_ema.weight": torch.randn(3)} for at in holders}
    contents = [state | extra.get(at, {}) for at, state in enumerate(shared)]
    refused(save_all(contents, tmp_path, suffix), tmp_path, "'model_ema.weight'", "--missing keep", "--exclude")
    expected, kept = mean(shared, weights), mean(list(extra.values()), [weights[at] for at in holders])
    assert_same(averaged(contents, tmp_path, suffix, weights=weights, missing="drop"), expected)
    assert_same(averaged(contents, tmp_path, suffix, weights=weights, missing="keep"), expected | kept)
    assert_same(averaged(contents, tmp_path, suffix, weights=weights, exclude="*_ema.*"), expected | extra.get(0, {}))


def test_integers_that_only_one_input_has_follow_the_template(tmp_path):
    (a, b), ids = states(2), {"embeddings.position_ids": torch.arange(4)}
    assert_same(averaged([a | ids, b], tmp_path), mean([a, b]) | ids)
    assert_same(averaged([a, b | ids], tmp_path), mean([a, b]))


def test_a_fine_tune_that_lacks_a_weight_has_not_changed_it(tmp_path):
    base, a, b = ({"v": torch.randn(3), "w": torch.randn(3)} for _ in range(3))
    first, *paths = save_all([base, a, {"v": b["v"]}], tmp_path)
    out = fp.checkpoints.merge(paths, tmp_path / "out", base=first, weights=[0.5, 0.5], missing="keep").path
    assert_same(load_file(out), fp.merge([a, b | {"w": base["w"]}], base=base, weights=[0.5, 0.5]))


def test_include_and_exclude(tmp_path):
    a, b = states(2)
    inpainting = a | {"conv_in.weight": torch.randn(2, 9)}
    contents, both = [inpainting, b | {"conv_in.weight": torch.randn(2, 4)}], mean([a, b])
    refused(save_all(contents, tmp_path), tmp_path, "(2, 9)", "(2, 4)", "--exclude 'conv_in.weight'")
    assert_same(averaged(contents, tmp_path, exclude="conv_in.*"), inpainting | both)
    found = averaged(contents, tmp_path, include=["0.*", "1.running_mean"], exclude="*.bias", dtype="float64")
    expected = mean([inpainting], dtype=torch.float64)
    assert_same(
        found, expected | {name: mean([a, b], dtype=torch.float64)[name] for name in ("0.weight", "1.running_mean")}
    )
    (tmp_path / "out").unlink()
    paths = save_all([a, b], tmp_path)
    refused(paths, tmp_path, "--include 'head.*' matches no tensor", include="head.*")
    refused(paths, tmp_path, "nothing to combine", exclude="*")
    refused(paths, tmp_path, "error, keep, drop", missing="ignore")


def test_a_glob_takes_all_names_of_a_tied_weight(tmp_path):
    a, b = Tied().state_dict(), Tied().state_dict()
    found = averaged([a, b], tmp_path, exclude="head.weight")
    assert_same(found, mean([a, b]) | {name: a[name] for name in ("head.weight", "embed.weight")})


def test_buffers_that_are_no_quantities_combine_as_in_memory(tmp_path):
    def model():
        layers = torch.nn.Sequential(torch.nn.utils.spectral_norm(torch.nn.Linear(5, 4)), torch.nn.Linear(4, 3))
        layers.register_buffer("mask", (torch.rand(20) > 0.5).float())
        return layers.state_dict()

    contents = [model(), model()]
    found = averaged(contents, tmp_path)
    assert_same(found, fp.average(contents))
    assert torch.equal(found["mask"], contents[1]["mask"]) and found["0.weight_u"].norm() == pytest.approx(1)


def test_safetensors_keeps_one_name_for_itself(tmp_path):
    with pytest.raises(ValueError, match="'__metadata__'.*Write a .pt"):
        fp.checkpoints.average([save({"__metadata__": torch.ones(2)}, tmp_path / "a.pt")], tmp_path / "a.safetensors")


def test_many_tied_names_take_linear_work(tmp_path):
    def calls(count):
        values = [torch.ones(1) for _ in range(count)]
        once = {f"a{at}": value for at, value in enumerate(values)}
        paths = save_all([once | {f"b{at}": value for at, value in enumerate(values)}, once], tmp_path, ".pt")
        checkpoints = list(map(fp.checkpoints.open, paths))
        with cProfile.Profile() as profile:
            assert all(map(all, pairing.pair(checkpoints).values()))
        return pstats.Stats(profile).total_calls

    assert calls(200) <= 11 * calls(20)


def test_an_input_of_weight_zero_counts_only_where_no_other_has_a_value(tmp_path):
    shared = {"w": torch.ones(1)}
    inputs = [shared | {"x": torch.ones(1)}, shared | {"x": torch.zeros(1), "y": torch.ones(1)}, shared]
    summary = fp.checkpoints.average(save_all(inputs, tmp_path), tmp_path / "out", [1, 0, 3], missing="keep")
    assert_same(dict(fp.checkpoints.open(summary.path)), dict.fromkeys("wxy", torch.ones(1)))

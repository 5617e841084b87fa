"""Small checkpoints, written by the libraries that people write them with."""

import pytest
import torch
from safetensors.torch import save_file
from support import convnet

import flatparams as fp


def states(count=3, dtype=torch.float32):
    """State dicts with weights, running statistics and an integer counter, all different."""
    made = [convnet().to(dtype).state_dict() for _ in range(count)]
    for number, state in enumerate(made):
        state["1.running_mean"].normal_()
        state["1.num_batches_tracked"].fill_(100_001 + number)
    return made


def save(state, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix.lower() == ".safetensors" else torch.save)(state, path, **options)
    return path


def save_all(contents, folder, suffix=".safetensors"):
    return [save(each, folder / f"in{number}{suffix}") for number, each in enumerate(contents)]


def mean(contents, weights=None, dtype=None):
    """In float64, rounded once. Integers are the last one's."""
    weights = weights or [1] * len(contents)
    return {
        name: (sum(w * each[name].double() for w, each in zip(weights, contents)) / sum(weights)).to(
            dtype or value.dtype
        )
        if value.is_floating_point()
        else contents[-1][name]
        for name, value in contents[0].items()
    }


def tree(folder):
    """All that lies under a folder, hidden files too."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused(inputs, folder, *words, error=ValueError, **options):
    """Averaging raises an error with these words in it, and leaves `folder` as it was."""
    before = tree(folder)
    with pytest.raises(error) as caught:
        fp.checkpoints.average(inputs, folder / "out", **options)
    for word in words:
        assert str(word) in str(caught.value)
    assert tree(folder) == before

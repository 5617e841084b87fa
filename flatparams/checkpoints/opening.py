"""Opens a checkpoint for use as a state dict."""

from __future__ import annotations

from . import formats, locating, renaming
from .checkpoint import Checkpoint
from .formats import Keys, PathLike
from .parsing import listing


def open(path: PathLike, key: Keys = None, *, rename: bool = True) -> Checkpoint:
    """A checkpoint as a state dict whose values stay on disk until they are used. No pickled code runs.

    Each tensor that it gives is a copy. Once the file has changed, asking for another raises ValueError.

    path: a file or a folder of any of the formats, or a model's id on the Hugging Face hub.
    key: where the weights are if it holds several sets, such as "state_dict_ema", "model.encoder" or "unet".
    rename: gives a transformers model's tensors the names that they have once loaded, if transformers is installed.

    >>> path = "run.pt"
    >>> torch.save({"epoch": 3, "model": {"weight": torch.ones(1, 2)}}, path)
    >>> fp.flatten(torch.nn.Linear(2, 1, bias=False)).copy_(fp.checkpoints.open(path))["weight"]
    tensor([[1., 1.]])
    """
    checkpoint = formats.read(locating.local(path), key)
    if checkpoint.choices and key is None:
        sets = listing(map(repr, checkpoint.choices), most=12)
        raise ValueError(f"{checkpoint.path}: it holds several sets of weights: {sets}. Choose one with key=.")
    checkpoint = checkpoint.main()
    return renaming.as_loaded(checkpoint) if rename else checkpoint

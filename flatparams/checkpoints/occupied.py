"""Writing a model into a folder that has one: nothing of the old model may load, and nothing else may be lost."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from . import roles
from .checkpoint import Clearing
from .parsing import listing

_KEPT_AS = ".replaced"
_LOADED = re.compile(
    r".*config\.json|(modules|model_index)\.json|.*\.(jinja|model(\.v\d+)?|spm|bpe|codes|tiktoken)"
    r"|(modeling|modular|configuration|tokenization|\w*processing|feature_extraction)_\w+\.py"
)
# What the libraries save a model as. Another name, such as model.old.safetensors, may be the only copy of a model.
_SAVED = re.compile(
    r"(model(?=.*safetensors)|(diffusion_)?pytorch_model|adapter_model)(_\d+)?"
    r"(\.(b?fp?(16|32)|(non_)?ema|safetensors|bin|index|json))+",
    re.I,
)


def _is_the_models(path: Path, config: str) -> bool:
    patterns = (_LOADED, roles.TOKENIZER, roles.TENSORS, roles.TRAINING_STATE)
    named = path.suffix == ".py" and re.search(rf'["-]{re.escape(path.stem)}\.\w+"', config)
    return bool(named or roles.INDEX.search(path.name) or any(each.fullmatch(path.name) for each in patterns))


def _folders(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    yield new, old
    for sub in new.iterdir():
        if sub.is_dir() and (old / sub.name).is_dir():
            yield from _folders(sub, old / sub.name)


def _keep_aside(path: Path, new: Path) -> None:
    names = (f"{path.name}{f'.{number}' if number else ''}{_KEPT_AS}" for number in itertools.count())
    target = new / next(name for name in names if not os.path.lexists(path.with_name(name)))
    try:
        os.link(path, target)
    except OSError:
        shutil.copy2(path, target)


def _refuse_stacking(folder: Path) -> None:
    stems = {standard.stem for standard in roles.standard_sets(folder)}
    if stems and "adapter_model" not in stems and (folder / "config.json").exists():
        raise FileExistsError(
            f"{folder}: it holds a whole model, on top of which a loader would put the adapter. Choose another folder, "
            "or fold the adapter in with 'flatparams merge LORA --base MODEL'."
        )


def clear(new: Path, old: Path) -> Clearing:
    """Takes out of `new` what would replace a file of the user's, and says which of the files in `old` must go."""
    stale, spared, renamed = [], [], []
    for source, target in list(_folders(new, old)):
        written = {path.name for path in source.iterdir()}
        stems = {standard.stem for name in written if (standard := roles.Standard.of(name))}
        has_tokenizer = any(map(roles.TOKENIZER.fullmatch, written))
        config = (source / "config.json").read_text(errors="replace") if "config.json" in written else ""
        if stems == {"adapter_model"}:
            _refuse_stacking(target)
        for path in sorted(filter(Path.is_file, target.iterdir())):
            standard = roles.Standard.of(path.name)
            replaced = path.name in written or (standard and standard.stem in stems and not standard.number)
            if replaced and standard and not _SAVED.fullmatch(roles.SHARD.sub("", path.name)):
                _keep_aside(path, source)
                stale += [] if path.name in written else [path]
                renamed.append(path)
            elif path.name in written:
                mine = source / path.name
                if mine.is_file() and not _is_the_models(path, config) and not filecmp.cmp(mine, path, shallow=False):
                    mine.unlink()
                    spared.append(path)
            elif replaced:
                stale.append(path)
            elif (
                # A loader would put an adapter on top of the new weights, or take these in their place.
                (stems and (path.name.startswith("adapter_") and (standard or path.name == "adapter_config.json")))
                or (stems and roles.OTHER_FORMATS.fullmatch(path.name) and "model" in path.stem)
                or (has_tokenizer and roles.TOKENIZER.fullmatch(path.name))
            ):
                _keep_aside(path, source)
                stale.append(path)
                renamed.append(path)
    notes = []
    if spared:
        notes.append(f"These files were there already, and are kept in place of the template's: {listing(spared)}.")
    if renamed:
        notes.append(f"These files are of the model that was there, and now end in {_KEPT_AS}: {listing(renamed)}.")
    return Clearing(stale, notes)

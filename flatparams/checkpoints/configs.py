"""What Hugging Face configs say about their weights, and whether two describe the same computation."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from . import renaming
from .checkpoint import Checkpoint
from .entries import dtype_name
from .parsing import read_object

# These leave the meaning of the weights alone: they tell of saving, training or generating, or are handled elsewhere.
_HARMLESS = re.compile(
    r"_.*|.*(version|name_or_path|dtype|dropout|pdrop|layerdrop|drop_path|initializer|_token_id|_token_index).*"
    r"|architectures|auto_map|transformers_weights|tie_word_embeddings|(\w+_)?vocab_size|max_position_embeddings"
    r"|use_cache|gradient_checkpointing|return_dict|output_(attentions|hidden_states|past|scores|router_logits)"
    r"|torchscript|(attn|experts)_implementation|pretraining_tp|unsloth.*|tokenizer_class|finetuning_task|problem_type"
    r"|task_specific_params|label2id|(min|max)_(length|new_tokens)|num_beams|do_sample|temperature|top_[kp]|typical_p"
    r"|early_stopping|\w*(length|repetition)_penalty|no_repeat_ngram_size|\w*suppress_tokens|forced_decoder_ids"
    r"|\w*loss_(coef|coefficient|weight|type)|mask_(time|feature)_\w+|apply_spec_augment|ctc_(loss|zero)_\w+|sample_size"
    # The state of diffusers' EMAModel.
    r"|(min_)?decay|optimization_step|update_after_step|use_ema_warmup|inv_gamma|power"
)
# A base may have been made for another task.
_OF_THE_HEAD = re.compile(r"id2label|num_labels|num_classes|summary_\w+")
_SCALED_IF_TIED = re.compile(r"(u?m|long)?t5")
_SCHEDULER = Path("scheduler/scheduler_config.json")  # diffusers'; the rest of it tells how to sample
_POOLING = "*_Pooling/config.json"  # sentence-transformers'


def settings(checkpoint: Checkpoint, key: str) -> list[Any]:
    config = checkpoint.config or {}
    return [each[key] for each in (config, config.get("text_config")) if isinstance(each, dict) and key in each]


def dtype_settings(dtype: torch.dtype | None) -> dict[str, Any]:
    return dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype)) if dtype else {}


def ties_head(checkpoint: Checkpoint) -> bool:
    return checkpoint.config is not None and all(settings(checkpoint, "tie_word_embeddings"))


def same_architecture(a: Checkpoint, b: Checkpoint) -> bool:
    kinds = [(each.config or {}).get("model_type") for each in (a, b)]
    return kinds[0] is not None and kinds[0] == kinds[1]


def _flat(config: dict[str, Any], of_base: bool, start: str = "") -> Iterator[tuple[str, Any]]:
    """The settings that matter, under dotted keys, in the same form whichever release of transformers wrote them."""
    config = dict(config)
    if _SCALED_IF_TIED.fullmatch(str(config.get("model_type"))):
        config.setdefault("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    if isinstance(rope := config.pop("rope_parameters", None) or config.get("rope_scaling"), dict):
        rope = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config["rope_scaling"] = None if rope in ({}, {"rope_type": "default"}) else rope
    for key, value in config.items():
        if _HARMLESS.fullmatch(key) or (of_base and _OF_THE_HEAD.fullmatch(key)):
            continue
        if key == "id2label":
            # Labels that nobody has named agree with any.
            if isinstance(value, dict) and any(label != f"LABEL_{at}" for at, label in value.items()):
                yield start + key, {at: str(label).lower() for at, label in value.items()}
        elif isinstance(value, dict) and key != "rope_scaling":
            yield from _flat(value, of_base, f"{start}{key}.")
        else:
            yield start + key, value


def _compare(configs: Sequence[dict[str, Any]], paths: Sequence[Path], ignored: Sequence[str], of_base: bool) -> None:
    a, b = (dict(_flat(config, of_base)) for config in configs)
    # A key that one lacks has its class's default.
    if a.keys() != b.keys():
        a, b = (dict(_flat(renaming.defaults(config), of_base)) | flat for config, flat in zip(configs, (a, b)))
    for key in a:
        overlooked = any(fnmatchcase(each, glob) for glob in ignored for each in (key, key.rpartition(".")[2]))
        if key in b and a[key] != b[key] and not overlooked:
            first, second = (json.dumps(each[key], default=str)[:80] for each in (a, b))
            raise ValueError(
                f"The configs differ in {key}: it is {first} in {paths[0]} and {second} in {paths[1]}, so their "
                f"weights mean different things. Pass --ignore-config {key} to combine them under the template's."
            )


def check(template: Checkpoint, other: Checkpoint, ignored: Sequence[str], of_base: bool = False) -> None:
    """Raises if the two compute differently with the same weights, but for keys that match a glob in `ignored`."""
    if template.home is None or other.home is None:
        return
    files = [sub / "config.json" for sub in (Path(), *template.components)]
    # These say what the outputs were trained to be, which fine-tuning a base may change.
    if not of_base:
        files += [_SCHEDULER, *(path.relative_to(template.home) for path in template.home.glob(_POOLING))]
    for file in files:
        paths = [home / file for home in (template.home, other.home)]
        if all(map(Path.is_file, paths)):
            found = list(map(read_object, paths))
            if file == _SCHEDULER:
                found = [{key: each[key] for key in each.keys() & {"prediction_type"}} for each in found]
            _compare(found, paths, ignored, of_base)

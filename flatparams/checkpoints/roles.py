"""What each file in a model's folder is, by its name."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

SHARD = re.compile(r"-\d+-of-\d+(?=\.)")
INDEX = re.compile(r"\.index(\.[^.]+)?\.json$", re.I)
_STANDARD = re.compile(
    r"(?P<stem>(diffusion_)?pytorch_model|(adapter_)?model)(?P<number>_\d+)?(\.(?P<variant>[^.]+))?"
    r"\.(?P<suffix>safetensors|bin)(?P<index>\.index(\.(?P<listed>[^.]+))?\.json)?",
    re.I,
)
# In the order in which the libraries look for them.
_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
TENSORS = re.compile(r".*\.(safetensors|pt|pth|bin|ckpt|pkl|npz|pth\.tar)", re.I)
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict|training_args)([-_]\w+)*"
    r"\.(pt|pth|bin|pkl)|optimizer_\d+|trainer_state\.json",
    re.I,
)
# What the libraries number. Another name, such as scheduler_net.pt, may be that of a network.
NUMBERED_STATE = re.compile(r"[a-z]+(_state|_states|_state_dict|_args)?([-_]\d+)*(\.\w+)?", re.I)
# The template's weights would come along in these as they were.
OTHER_FORMATS = re.compile(
    r".*\.(h5|keras|msgpack|ot|onnx(_data|\.data)?|gguf|tflite|mlmodel|mlpackage|engine|pdparams|nemo|pb)(\.index\.json)?"
    r"|(openvino|ggml)[-_].*|onnx|openvino|coreml|global_step\d+",
    re.I,
)
STEP = re.compile(r"(tmp-)?(checkpoint|ckpt|epoch|step|iter)[-_=]?\d+.*", re.I)
# These tell of the template's own training, or are earlier steps of it.
HISTORY = re.compile(
    r"\..*|README.*|.*results.*\.(json|txt)|.*\.(log|replaced)|events\.out\..*|runs|wandb|mlruns|(lightning_)?logs"
    rf"|__pycache__|zero_to_fp32\.py|latest|checkpoints|{STEP.pattern}",
    re.I,
)
LORA_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")  # diffusers'
COMPONENT = re.compile(r"(unet|transformer|vae|text_encoder|controlnet|prior|t2iadapter)(_\w+)?")
TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|chat_template\..*"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
)


class Standard(NamedTuple):
    """The name under which transformers, diffusers, peft or accelerate keeps one set of weights."""

    stem: str
    number: str  # accelerate's "_1" for a second model
    variant: str  # such as ".fp16"

    @classmethod
    def of(cls, name: str) -> Standard | None:
        """A shard has that of its index."""
        if not (found := _STANDARD.fullmatch(SHARD.sub("", name))):
            return None
        variant = found["variant"] or found["listed"]
        stem = found["stem"].lower().removeprefix("pytorch_")
        return cls(stem, found["number"] or "", f".{variant}" if variant else "")

    @property
    def rank(self) -> tuple[object, ...]:
        return self.number, _STEMS.index(self.stem), self.variant


def is_weights(path: Path) -> bool:
    standard = Standard.of(path.name)
    return standard is not None and not standard.number


def standard_sets(folder: Path) -> dict[Standard, Path]:
    """The file that holds or lists each, the main one first. Where a set has several, the one that a loader takes."""
    found: dict[Standard, Path] = {}
    files = sorted(folder.iterdir(), key=lambda path: (".safetensors" not in path.name.lower(), len(path.name)))
    for path in files:
        if (standard := Standard.of(path.name)) and not SHARD.search(path.name):
            found.setdefault(standard, path)
    return {standard: found[standard] for standard in sorted(found, key=lambda standard: standard.rank)}

"""The benchmark models, with random weights. The first four have speed targets; nothing was tuned to the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _lora() -> nn.Module:
    import peft
    import transformers

    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))


def _distilgpt2() -> nn.Module:
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))


def _deep_llama() -> nn.Module:
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 256}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes))


def _linears(count: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)),
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64), 24, enable_nested_tensor=False),
    "mobilenet": lambda: _timm("mobilenetv3_small_100"),
    "resnet50": lambda: _timm("resnet50"),
    "vit_tiny": lambda: _timm("vit_tiny_patch16_224"),
    "vit_small": lambda: _timm("vit_small_patch16_224"),
    "regnet": lambda: _timm("regnetx_002"),
    "deep_llama": _deep_llama,
    "lstm": lambda: nn.LSTM(256, 512, 3, bidirectional=True),
    "lora": _lora,
    "moe": lambda: _linears(2500, 32),  # the experts of a mixture: 5,000 tensors
    "distilgpt2": _distilgpt2,
    "500m": lambda: _linears(120, 2048),
}
STANDARD = ("mlp", "transformer", "mobilenet", "resnet50")
_INPUTS = {"mlp": (8, 17), "transformer": (4, 2, 32), "mobilenet": (2, 3, 64, 64), "resnet50": (2, 3, 64, 64)}
_INPUTS |= {"regnet": (2, 3, 64, 64), "lstm": (4, 2, 256), "moe": (2, 32), "500m": (2, 2048)}
_INPUTS |= dict.fromkeys(("vit_tiny", "vit_small"), (1, 3, 224, 224))


@dataclass(frozen=True)
class Setting:
    name: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    flatten: bool = True
    compile: bool = field(default=False, compare=False)  # whether torch.compile is among the peers
    graphs: bool = False  # whether every side is replayed from a CUDA graph

    def model(self, seed: int = 0, gradients: bool = False) -> nn.Module:
        """A new model; equal seeds give equal weights and gradients."""
        torch.manual_seed(seed)
        with torch.device(self.device):
            model = MODELS[self.name]().to(self.device, self.dtype)
        for parameter in trainable(model) if gradients else ():
            parameter.grad = torch.randn_like(parameter) * 0.01
        return model

    def batch(self) -> Tensor:
        """A small input."""
        if self.name not in _INPUTS:
            return torch.arange(16, device=self.device)[None]
        return torch.randn(_INPUTS[self.name], device=self.device, dtype=self.dtype)


def trainable(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]

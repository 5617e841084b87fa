"""A Llama of any size, and torch's recipe for stepping inside backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def llama(width: int, layers: int, words: int, dtype: torch.dtype, device: str = "cpu") -> nn.Module:
    """Made in its own dtype, so that no larger copy sets the process's peak."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    config = LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device=device)
    # One random matrix serves all, since drawing every weight takes longer than the steps.
    values = torch.randn(width * 11 // 4 * width, device=device).mul_(0.02)
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split(len(values)):
            part.copy_(values[: len(part)] + (parameter.ndim == 1))
    with torch.device(device):
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def step_in_backward(model: nn.Module, make: Callable[[list[Tensor]], Any]) -> None:
    """An optimizer for each parameter, which a hook steps."""
    optimizers = {parameter: make([parameter]) for parameter in model.parameters()}

    def step(parameter: Tensor) -> None:
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)

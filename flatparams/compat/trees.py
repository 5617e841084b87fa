"""Nested inputs and outputs. Libraries register their containers with torch's pytree, which has no public name."""

from .lookup import required

tree_flatten, tree_unflatten, tree_map, tree_map_only = (
    required(f"torch.utils._pytree:{name}", "find the tensors in a model's inputs and outputs")
    for name in ("tree_flatten", "tree_unflatten", "tree_map", "tree_map_only")
)

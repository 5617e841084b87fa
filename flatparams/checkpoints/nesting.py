"""Finds the weights among all else that a training loop saves, and puts new ones in their place."""

from __future__ import annotations

import argparse
import copy
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from .entries import Entry
from .parsing import listing
from .unpickling import Foreign

Route = tuple[Any, ...]  # the keys that lead from the top of a file to a value
TOP = "."
_EXTRA_STATE = "_extra_state"
_BOOKKEEPING = re.compile(
    r"(last_|lr_)?(optim(izers?)?|schedulers?)(_.*)?|callbacks|loops|hyper_parameters|.*extra_state|.*rng.*", re.I
)


def dotted(route: Route) -> str:
    return ".".join(map(str, route)) or TOP


def _children(node: Any) -> Any:
    if type(node) in (list, tuple):
        return enumerate(node)
    node = vars(node) if isinstance(node, argparse.Namespace) else node
    return node.items() if isinstance(node, dict) else ()


def walk(node: Any, route: Route = (), seen: set[int] | None = None) -> Iterator[tuple[Route, Any]]:
    """Every value, with the contents of each container once, however often the file refers to it."""
    seen = set() if seen is None else seen
    yield route, node
    if id(node) not in seen:
        seen.add(id(node))
        for key, child in _children(node):
            yield from walk(child, (*route, key), seen)


def candidates(tree: Any, ignored: Container[Entry] = ()) -> list[Route]:
    """The dicts that look like a model's state dict."""
    found: dict[Route, bool] = {}
    optimizers = set()
    for route, node in walk(tree):
        if isinstance(node, dict) and "param_groups" in node:
            optimizers.add(route)
        if not isinstance(node, Entry) or node in ignored or not route or not isinstance(route[-1], str):
            continue
        home = route[:-1]
        if not any(home[:n] in optimizers or _BOOKKEEPING.fullmatch(str(key)) for n, key in enumerate(home)):
            found[home] = found.get(home, False) or (node.form.averaged and bool(node.form.shape))
    # A loss or a counter may be a tensor too, so scalars and integers count only if there is nothing else.
    routes = [route for route, weighty in found.items() if weighty] or ([] if ignored else list(found))
    outer = {route[:length] for route in routes for length in range(len(route))}
    # A dict that holds weights beside another model's is a choice for the user. One that holds a few tensors is not.
    return [route for route in routes if route not in outer or _has_parameters(_at(tree, route))]


def _has_parameters(node: dict[Any, Any]) -> bool:
    return any(isinstance(value, Entry) and str(key).endswith(("weight", "bias")) for key, value in node.items())


def _at(tree: Any, route: Route) -> Any:
    for key in route:
        tree = dict(_children(tree))[key]
    return tree


def locate(tree: Any, key: str | None, path: Path) -> Route:
    """Where the weights are. `key` is for nested files only, so that it can be given with a mixture of inputs."""
    if isinstance(tree, Foreign):
        raise ValueError(f"{path}: it holds a whole pickled {tree.kind}, whose code is not run. Save its state_dict().")
    routes = candidates(tree)
    choices = listing((repr(dotted(route)) for route in routes), most=12)
    if key is not None:
        for route, node in walk(tree):
            if isinstance(node, dict) and dotted(route) == key:
                return route
    if not routes:
        foreign = sorted({node.kind for _, node in walk(tree) if isinstance(node, Foreign)})
        cause = f", only objects whose code is not run ({listing(foreign)})" if foreign else ""
        raise ValueError(f"{path}: it holds no dict of named tensors{cause}. Save a state_dict().")
    if key is not None and routes != [()]:
        raise ValueError(f"{path}: it has no dict under the key {key!r}. The candidates are {choices}.")
    if len(routes) > 1:
        raise ValueError(f"{path}: it holds several sets of weights: {choices}. Choose one with --key.")
    return routes[0]


def weights(tree: Any, home: Route, path: Path) -> dict[str, tuple[Route, Entry]]:
    """Each tensor under `home`, by name."""
    found: dict[str, tuple[Route, Entry]] = {}
    for route, node in walk(_at(tree, home)):
        if not isinstance(node, (Entry, Foreign)):
            continue
        name = dotted(route)
        if any(str(key).endswith(_EXTRA_STATE) for key in route[:-1]):
            continue
        if isinstance(node, Entry):
            if found.setdefault(name, (home + route, node))[0] != home + route:
                raise ValueError(f"{path}: two of its tensors are named {name!r}.")
        elif not name.endswith(_EXTRA_STATE) and (len(route) == 1 or "tensor" in node.kind.lower()):
            raise ValueError(
                f"{path}: {name!r} is not a plain tensor ({node.kind}). "
                "Quantized, sparse and sharded weights must be made dense before they are saved."
            )
    return found


def replaced(node: Any, values: Mapping[Route, Any]) -> Any:
    """A copy with other values at some routes, whose last key may be new."""
    if () in values:
        return values[()]
    inner: dict[Any, dict[Route, Any]] = {}
    for route, value in values.items():
        inner.setdefault(route[0], {})[route[1:]] = value
    children = dict(_children(node))
    changed = {key: replaced(children.get(key), below) for key, below in inner.items()}
    if type(node) in (list, tuple):
        return type(node)((children | changed).values())
    node = copy.copy(node)
    (node if isinstance(node, dict) else vars(node)).update(changed)
    return node

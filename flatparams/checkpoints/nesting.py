"""Finds the sets of weights among all else that a training loop saves."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .checkpoint import Checkpoint
from .contents import Branch, Leaf, Opaque
from .parsing import NoWeights, listing

Route = tuple[Any, ...]  # the keys that lead from the top of a file to a value
TOP = "."
BARE = "tensor"  # the name of a tensor that was saved by itself
_EXTRA_STATE = "_extra_state"
_OPTIMIZER = re.compile(r"(last_|lr_)?(optim(izers?)?|schedulers?)(_.*)?|.*extra_state|.*rng.*", re.I)
# The other names that this matches may also be those of a network, such as a learned optimizer.
_SURELY_OPTIMIZER = re.compile(
    r"(last_|lr_)?(optim(izers?)?|schedulers?)(_\d+|_states?(_dicts?)?)?|.*extra_state", re.I
)
_TRAINER = re.compile(r"callbacks|loops|hyper_parameters", re.I)
_AVERAGE = re.compile(r"(^|[_.])(ema|swa|shadow|averaged?)([_.]|$)", re.I)
_LOGS = re.compile(r"(^|_)(hist(ory)?|loss(es)?|metrics?|logs?|stats|scores?|results?)$", re.I)


class Sets(NamedTuple):
    leaves: dict[str, Leaf]
    homes: list[Route]  # of the main sets. If there is one, names start there, and otherwise at the top
    beside: set[str]  # the names in further sets, which start at the top
    rest: list[str]  # where else there are floating tensors that might be weights


class Nested(Checkpoint):
    """A checkpoint whose sets of weights lie among other things."""

    def __init__(self, path: Path, sets: Sets) -> None:
        super().__init__(path, {name: leaf.entry for name, leaf in sets.leaves.items()})
        self.sets, self.beside = sets, sets.beside
        self.route = sets.homes[0] if len(sets.homes) == 1 else ()  # where its names start
        self.key = dotted(self.route) if self.route else None
        self.choices = list(map(dotted, sets.homes)) if len(sets.homes) > 1 else []


def dotted(route: Route) -> str:
    return ".".join(map(str, route)) or TOP


def walk(node: Any, route: Route = (), seen: set[int] | None = None) -> Iterator[tuple[Route, Any]]:
    """Every value, with the contents of each container once, however often the file refers to it."""
    seen = set() if seen is None else seen
    yield route, node
    if isinstance(node, Branch) and id(node) not in seen:
        seen.add(id(node))
        for key, child in node.items():
            yield from walk(child, (*route, key), seen)


def at(tree: Any, route: Route) -> Any:
    for key in route:
        tree = tree[key]
    return tree


def _shapes(branch: Branch) -> set[tuple[int, ...]]:
    """Those that weights could have. A loss or a counter may be a tensor too."""
    forms = (node.entry.form for node in branch.values() if isinstance(node, Leaf))
    return {form.shape for form in forms if form.averaged and form.shape}


def _has_parameters(branch: Branch) -> bool:
    return any(isinstance(node, Leaf) and str(key).endswith(("weight", "bias")) for key, node in branch.items())


def _mirrors(branch: Branch, model: Branch) -> bool:
    names = tuple(map(str, model))
    return _shapes(branch) <= _shapes(model) and all(str(key).endswith(names) for key in branch)


def _owner(tree: Any, route: Route) -> str:
    """Whose state lies at a route: "optimizer", "trainer" or "model"; or "doubtful" if only a name hints."""
    owner = "model"
    for key in route:
        stepped = "param_groups" in tree
        if (stepped and key in ("state", "param_groups")) or str(key).endswith(_EXTRA_STATE):
            return "optimizer"
        if stepped or _SURELY_OPTIMIZER.fullmatch(str(key)):
            owner = "optimizer"
        elif owner != "optimizer" and _OPTIMIZER.fullmatch(str(key)):
            owner = "doubtful"
        # An average that an optimizer keeps beside its own state is a set of weights, as a callback's is.
        if _AVERAGE.search(str(key)) if owner in ("optimizer", "doubtful") else _TRAINER.fullmatch(str(key)):
            owner = "trainer"
        tree = tree[key]
    return owner


def _candidates(tree: Any) -> tuple[list[Route], list[Route], list[Route]]:
    """The dicts that look like a state dict; the lists and callbacks' states with the same shapes; other holders."""
    seen: set[int] = set()
    holders = {
        route: node
        for route, node in walk(tree, seen=seen)
        if isinstance(node, Branch) and id(node) not in seen and any(isinstance(each, Leaf) for each in node.values())
    }
    owners = {route: _owner(tree, route) for route in holders}
    # An optimizer's state may have the names and shapes of the model's weights. A network has its own.
    models = [holders[route] for route in holders if owners[route] == "model"]
    for route, holder in holders.items():
        if owners[route] == "doubtful" and _has_parameters(holder) and not any(_mirrors(holder, m) for m in models):
            owners[route] = "model"
    own = [route for route in holders if owners[route] == "model"]
    named = [r for r in own if any(isinstance(key, str) and isinstance(each, Leaf) for key, each in holders[r].items())]
    weighty = [route for route in named if _shapes(holders[route])]
    outer = {route[:length] for route in weighty for length in range(len(route))}
    # A dict that holds a few tensors beside a model's dict is no set of weights, and nor is a log.
    main = [
        route
        for route in weighty
        if _has_parameters(holders[route]) or not (route in outer or (route and _LOGS.search(str(route[-1]))))
    ]
    averages = [route for route in own if route and _AVERAGE.search(str(route[-1])) and _shapes(holders[route])]
    main = main or averages or weighty or named
    shapes = set().union(*(_shapes(holders[route]) for route in main))
    others = [route for route in holders if route not in main and owners[route] != "optimizer"]
    others = [route for route in others if _shapes(holders[route])]
    copies = [route for route in others if route not in outer and _shapes(holders[route]) <= shapes]
    copies = [route for route in copies if owners[route] != "doubtful" and not _LOGS.search(dotted(route[-1:]))]
    return main, copies, [route for route in others if route not in copies and owners[route] != "trainer"]


def _below(tree: Any, home: Route, path: Path, whole: bool) -> Iterator[tuple[Route, Leaf]]:
    """Each tensor under `home`. Unless `whole`, those of an optimizer or a trainer there are passed over."""
    top = at(tree, home)
    for route, node in walk(top):
        if not isinstance(node, (Leaf, Opaque)) or any(str(key).endswith(_EXTRA_STATE) for key in route[:-1]):
            continue
        if not whole and _owner(top, route[:-1]) != "model":
            continue
        if isinstance(node, Leaf):
            yield home + route, node
        elif not dotted(route).endswith(_EXTRA_STATE):
            raise ValueError(
                f"{path}: {dotted(route)!r} is not a plain tensor ({node.kind}). "
                "Quantized, sparse and sharded weights must be made dense before they are saved."
            )


def _chosen(tree: Any, keys: Sequence[str], main: list[Route], others: list[Route], path: Path) -> list[Route]:
    """Keys are for nested files only, so that they can be given with a mixture of inputs."""
    routes = {dotted(route): route for route, node in walk(tree) if isinstance(node, Branch)}
    if absent := [key for key in keys if key not in routes]:
        if main == [()]:
            return []
        choices = listing((repr(dotted(route)) for route in (*main, *others)), most=12)
        raise ValueError(f"{path}: it has no dict under the key {absent[0]!r}. The candidates are {choices}.")
    return [routes[key] for key in dict.fromkeys(keys)]


def find(tree: Any, keys: Sequence[str], path: Path) -> Sets:
    """The sets that `keys` name, or else all."""
    if isinstance(tree, Leaf):
        return Sets({BARE: tree}, [()], set(), [])
    main, copies, others = _candidates(tree)
    chosen = _chosen(tree, keys, main, copies, path) if keys else []
    if not (homes := chosen or main):
        kinds = sorted({node.kind for _, node in walk(tree) if isinstance(node, Opaque)})
        cause = f", only tensors that are not plain ({listing(kinds)})" if kinds else ""
        raise NoWeights(f"{path}: it holds no dict of named tensors{cause}. Save a state_dict().")
    found = {route: leaf for home in homes for route, leaf in _below(tree, home, path, bool(chosen))}
    start = len(homes[0]) if len(homes) == 1 else 0
    names = {route: dotted(route[start:]) for route in found}
    taken = {leaf.entry for leaf in found.values()}
    beside, rest = set(), []
    for home in (*main, *copies, *others):
        for key, leaf in at(tree, home).items():
            route = (*home, key)
            # A tensor that the file holds in several places changes in all of them.
            if not isinstance(leaf, Leaf) or route in found or leaf.entry in taken:
                continue
            if not chosen and (home in copies or leaf.is_parameter):
                found[route], names[route] = leaf, dotted(route)
                beside.add(dotted(route))
            elif leaf.entry.form.averaged and leaf.entry.form.shape:
                rest.append(dotted(home or route))
    leaves: dict[str, Leaf] = {}
    for route, leaf in found.items():
        if leaves.setdefault(names[route], leaf) is not leaf:
            raise ValueError(f"{path}: two of its tensors are named {names[route]!r}.")
    return Sets(leaves, homes, beside, list(dict.fromkeys(rest)))

"""A plan in words, with the code that it generates: what `explain` prints."""

from __future__ import annotations

from collections.abc import Iterable

from ..kernels.cpu import engine as cpu
from ..kernels.cuda import engine as cuda
from ..kernels.ir import Port
from ..kernels.schedule import Pass
from .plan import Plan


def _listed(ports: Iterable[Port]) -> str:
    ordered = sorted(ports, key=lambda port: port.position)
    return ", ".join(f"#{port.position + 1} {str(port.dtype)[6:]}" for port in ordered) or "nothing"


def _code(plan: Plan, work: Pass, engine: str) -> Iterable[str]:
    if engine == "cpu":
        return [cpu.source(work, cpu.current_target(), cpu.Stack.of(work, plan.members))]
    return [source.text for source in cuda.sources(work, len(plan.traits.ready))] if engine == "cuda" else ()


def report(plan: Plan) -> str:
    lines = [f"{plan.name}: {len(plan.lead.segments)} tensors, {plan.lead.numel} elements"]
    listings: list[str] = []
    for passes, place, _, _ in plan.compiled.values():
        # The others finish per-parameter values, such as the square root of a norm, and touch no element.
        sweeps = [work for work in passes if work.elementwise]
        if passes:
            count = f"{len(sweeps)} pass{'' if len(sweeps) == 1 else 'es'}"
            moved = sum(work.bytes_per_element for work in sweeps)
            lines.append(f"{place.engine} engine on {place.device}: {count}, {moved} bytes per element")
        for number, work in enumerate(sweeps, 1):
            reads, writes = _listed(work.reads), _listed(store.port for store in work.stores)
            lines.append(f"  pass {number}: reads {reads}; writes {writes}; {len(work.reductions)} reductions")
        listings += [text for work in passes for text in _code(plan, work, place.engine)]
    if plan.staged:
        lines.append(f"{len(plan.staged)} tensors are copied first, such as {plan.staged[0].form.name!r}")
    return "\n\n".join(["\n".join(lines), *listings])

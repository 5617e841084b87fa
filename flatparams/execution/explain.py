"""A plan in words, with the code that it generates: what `explain` prints."""

from __future__ import annotations

from collections.abc import Iterable

from ..kernels.cpu import engine as cpu
from ..kernels.cpu.sweeps import walk_of
from ..kernels.cuda import engine as cuda
from ..kernels.cuda import sweeps
from ..kernels.ir import Port
from ..kernels.schedule import Pass
from ..kernels.script import Route, Script, Staging, Sweep
from .plan import Plan


def _listed(ports: Iterable[Port]) -> str:
    ordered = sorted(ports, key=lambda port: port.position)
    return ", ".join(f"#{port.position + 1} {str(port.dtype)[6:]}" for port in ordered) or "nothing"


def _code(plan: Plan, work: Pass, engine: str) -> Iterable[str]:
    if engine == "cpu":
        return [cpu.source(work, cpu.current_target(), cpu.Stack.of(work, plan.members, plan.lead.numel))]
    return [source.text for source in cuda.sources(work, len(plan.traits.ready))] if engine == "cuda" else ()


def _named(routes: Iterable[Route], script: Script) -> str:
    def name(route: Route) -> str:
        if route.port:
            return _listed([route.port])
        how = {"add": " by sums", "maximize": " by maxima"}.get(
            route.move, "" if not route.map or route.map.in_step else " along a map"
        )
        return f"scratch {route.array + 1} ({script.arrays[route.array].domain.count}){how}"

    return ", ".join(map(name, routes)) or "nothing"


def _steps(script: Script) -> Iterable[str]:
    for step in script.steps:
        reads = _named((route for route in step.routes if route.move == "read"), script)
        writes = _named((route for route in step.routes if route.move != "read"), script)
        if isinstance(step, Staging):
            shapes = ", ".join(str(form.shape) for form in step.stage.inputs)
            yield f"stage {step.stage.function.name}({shapes}): reads {reads}; writes {writes}"
        elif not isinstance(step, Sweep):
            yield f"between ranks: completes {writes if step.routes else 'those reductions'}"
        elif step.work.elementwise:
            reductions = len(step.work.reductions)
            yield f"pass over {step.domain.count} elements: reads {reads}; writes {writes}; {reductions} reductions"


def _sweep_code(sweep: Sweep, engine: str) -> Iterable[str]:
    if engine == "cuda":
        return [sweeps.source(part.work, part.tiling).text for part in sweeps.parts(sweep)]
    return [cpu.source(sweep.work, cpu.current_target(), walk_of(sweep).form)] if engine == "cpu" else ()


def report(plan: Plan) -> str:
    lines = [f"{plan.name}: {len(plan.lead.segments)} tensors, {plan.lead.numel} elements"]
    listings: list[str] = []
    for passes, place, _, _, course in plan.compiled.values():
        # The others finish per-parameter values, such as the square root of a norm, and touch no element.
        loops = [work for work in passes if work.elementwise]
        if passes:
            count = f"{len(loops)} pass{'' if len(loops) == 1 else 'es'}"
            moved = sum(work.bytes_per_element for work in loops)
            lines.append(f"{place.engine} engine on {place.device}: {count}, {moved} bytes per element")
        for number, work in enumerate(loops, 1):
            reads, writes = _listed(work.reads), _listed(store.port for store in work.stores)
            lines.append(f"  pass {number}: reads {reads}; writes {writes}; {len(work.reductions)} reductions")
        listings += [text for work in passes for text in _code(plan, work, place.engine)]
        if course:
            stages = sum(isinstance(step, Staging) for step in course.script.steps)
            count = f"{stages} stage{'' if stages == 1 else 's'}"
            lines.append(f"{place.engine} engine on {place.device}, for shape {course.shape}: {count}")
            lines += [f"  {step}" for step in _steps(course.script)]
            listings += [text for sweep in course.script.sweeps for text in _sweep_code(sweep, place.engine)]
    if plan.staged:
        lines.append(f"{len(plan.staged)} tensors are copied first, such as {plan.staged[0].form.name!r}")
    return "\n\n".join(["\n".join(lines), *dict.fromkeys(listings)])

"""What a rule reads from outside itself is never stale, and what it would change out there is refused."""

import collections
import dataclasses
import enum
import functools
import io
import itertools
import math
import os
import random
import sys
import types
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from meaning import assert_means_its_loop, nothing_compiles, traces, vectors

import flatparams as fp

RATE = 1.0


def from_global(x):
    return x * RATE


@dataclasses.dataclass
class Config:
    rate: float = 1.0

    @property
    def computed(self):
        return self.rate

    def scale(self, x):
        return x * self.rate


def holders():
    """Pairs of a rule that multiplies by a number from outside, and a function that sets that number."""
    this, config, table, items, tensor, array = sys.modules[__name__], Config(), {}, [0], torch.ones(()), np.ones(1)
    nested, module, number, helper, pair = types.SimpleNamespace(), types.ModuleType("settings"), 0, None, ()

    class Settings:
        rate = 0

    class Tuple(typing.NamedTuple):
        unused: int
        rate = property(lambda self: config.rate)

    class Mode(enum.Enum):
        ONLY = 1

    def with_number(x, rate=0):
        return x * rate

    def with_keyword(x, *, rate=0):
        return x * rate

    def with_attribute(x):
        return x * getattr(with_attribute, "rate", 1)

    def rewritten(x):
        return x

    def with_a_class(x):
        class Local:
            rate = RATE

        return x * Local.rate

    named, member = Tuple(0), Mode.ONLY

    def with_default(x, rates=items):
        return x * rates[0]

    def imports(x):
        import test_captures

        return x * test_captures.RATE

    def assign(value):
        nonlocal number, helper, pair
        number, helper, pair = value, lambda x: x * value, (0, value)
        this.RATE = config.rate = table["rate"] = items[0] = array[0] = Settings.rate = module.rate = value
        tensor.fill_(value)
        member.rate = with_attribute.rate = with_keyword.__kwdefaults__["rate"] = value
        with_number.__defaults__, rewritten.__code__ = (value,), eval(f"lambda x: x * {value}").__code__
        nested.config = Config(value)
        os.environ["RATE_OF_A_RULE"] = str(value)

    return assign, {
        "global": lambda x: x * RATE,
        "helper's global": lambda x: from_global(x),
        "module's helper": lambda x: this.from_global(x),
        "nested function": lambda x: (lambda: x * RATE)(),
        "closure": lambda x: x * number,
        "branch": lambda x: x * (3 if number == 3 else number),
        "math": lambda x: x * math.sqrt(number**2),
        "tuple": lambda x: x * pair[1],
        "replaced helper": lambda x: helper(x),
        "helper's default": lambda x: with_default(x),
        "helper's number": lambda x: with_number(x),
        "helper's keyword": lambda x: with_keyword(x),
        "helper's attribute": lambda x: x * with_attribute.rate,
        "helper's own attribute": lambda x: with_attribute(x),
        "helper's code": lambda x: rewritten(x),
        "class in the rule": with_a_class,
        "own default": with_keyword,
        "own code": rewritten,
        "named tuple's property": lambda x: x * named.rate,
        "named tuple passed on": lambda x: x * (lambda each: each.rate)(named),
        "enum's attribute": lambda x: x * member.rate,
        "enum in a tuple": lambda x: x * [member][0].rate,
        "attribute": lambda x: x * config.rate,
        "getattr": lambda x: x * getattr(config, "rate", 0),
        "property": lambda x: x * config.computed,
        "method": lambda x: config.scale(x),
        "replaced object": lambda x: x * nested.config.rate,
        "class": lambda x: x * Settings.rate,
        "module": lambda x: x * module.rate,
        "import": imports,
        "dict": lambda x: x * table["rate"],
        "list": lambda x: x * items[0],
        "tensor": lambda x: x * tensor,
        "tensor's item": lambda x: x * tensor.item(),
        "computed tensor": lambda x: x * (tensor * 1),
        "array": lambda x: x * array[0],
        "environment": lambda x: x * float(os.getenv("RATE_OF_A_RULE")),
    }


@pytest.mark.parametrize("kind", holders()[1])
def test_a_captured_number_is_never_stale(kind, monkeypatch):
    monkeypatch.setenv("RATE_OF_A_RULE", "")
    assign, functions = holders()
    rule, x = fp.rule(functions[kind]), fp.Vector({"x": torch.ones(2)})
    for value in (3.0, 5.0, 1, 3.0):
        assign(value)
        assert rule(x)["x"].tolist() == [value] * 2
    assign(7.0)
    with nothing_compiles():
        assert rule(x)["x"].tolist() == [7] * 2


@pytest.mark.parametrize(("kind", "retraced"), [("global", 0), ("attribute", 0), ("module's helper", 0), ("dict", 3)])
def test_only_mutable_objects_are_traced_at_every_call(kind, retraced, monkeypatch):
    monkeypatch.setenv("RATE_OF_A_RULE", "")
    assign, functions = holders()
    assign(3.0)
    rule, x = fp.rule(functions[kind]), fp.Vector({"x": torch.ones(2)})
    rule(x)
    seen = traces(monkeypatch)
    for _ in range(3):
        rule(x)
    assert len(seen) == retraced


@pytest.mark.parametrize(
    ("source", "read", "write", "values"),
    [
        ("torch.get_num_threads()", torch.get_num_threads, torch.set_num_threads, (1, 2)),
        ("torch.default_generator.initial_seed()", torch.initial_seed, torch.manual_seed, (1, 2)),
        ("getattr(torch, 'get_num_threads')()", torch.get_num_threads, torch.set_num_threads, (1, 2)),
        ("torch.ones(()).dtype.itemsize", torch.get_default_dtype, torch.set_default_dtype, (torch.half, torch.float)),
        (
            "torch.backends.cudnn.benchmark",
            lambda: torch.backends.cudnn.benchmark,
            functools.partial(setattr, torch.backends.cudnn, "benchmark"),
            (False, True),
        ),
    ],
)
def test_a_setting_of_torchs_is_never_stale(source, read, write, values):
    rule, x, before = fp.rule(eval(f"lambda x: x * {source}")), fp.Vector({"x": torch.ones(1)}), read()
    try:
        for value in values * 2:
            write(value)
            assert rule(x)["x"].item() == eval(source)
    finally:
        write(before)


@given(st.lists(st.sampled_from([0.0, -0.0, 1, 1.0, True, math.nan, 2.5]), min_size=2, max_size=4), st.booleans())
def test_equal_numbers_of_another_type_or_sign_are_told_apart(values, in_a_tuple):
    def body(x):
        number = held[0] if in_a_tuple else held
        return x * math.copysign(len(str(number)), number)

    rule, x = fp.rule(body), fp.Vector({"x": torch.ones(1)})
    for value in values:
        held = (value,) if in_a_tuple else value
        assert rule(x)["x"].item() == body(torch.ones(1)).item()


def test_torchs_functions_and_settings_are_not_traced_at_every_call(monkeypatch):
    rule = fp.rule(lambda x: torch.sqrt(x).to(torch.float64) * torch.nn.functional.relu(x) * torch.get_num_threads())
    (x,) = vectors(1)
    rule(x)
    seen = traces(monkeypatch)
    rule(x)
    assert not seen


def test_a_helper_in_another_module_sees_the_types_of_the_plain_loop():
    module = types.ModuleType("helpers")
    exec("import torch\ndef twice(x): return 2 * x if isinstance(x, torch.Tensor) else x", vars(module))
    assert_means_its_loop(lambda p: module.twice(p))


def side_effects():
    norms, counts, recent, config, calls, tally = [], {"n": 0}, collections.deque(), Config(), 0, torch.zeros(())
    table = {"norms": norms}

    class Recorder:
        def __init__(self):
            self.norms = norms

        def record(self, value):
            self.norms.append(value)

        def count(self):
            self.deep["inner"].config.rate += 1

        def count_outside(self):
            nonlocal calls
            calls += 1

        def log(self):
            self.file.write("x")

    holder = Recorder()
    holder.deep, holder.file = {"inner": types.SimpleNamespace(config=config)}, io.StringIO()

    def counts_deep_in_a_method(p):
        holder.count()

    def counts_in_a_methods_closure(p):
        holder.count_outside()

    def writes_a_file_in_a_method(p):
        holder.log()

    def appends(p):
        norms.append(p.norm())

    def appends_through_an_object(p):
        holder.norms.append(p.norm())

    def appends_through_a_dict(p):
        table["norms"].append(p.norm())

    def appends_in_a_method(p):
        holder.record(p.norm())

    def queues(p):
        recent.append(p.norm())

    def counts_in_a_dict(p):
        counts["n"] += 1

    def counts_in_an_attribute(p):
        config.rate += 1

    def counts_in_a_closure(p):
        nonlocal calls
        calls += 1

    def counts_in_a_tensor(p):
        tally.add_(1)

    functions = {name: value for name, value in locals().items() if isinstance(value, types.FunctionType)}
    return (
        functions,
        lambda: len(norms) + len(recent) + counts["n"] + config.rate - 1 + calls + tally.item() + holder.file.tell(),
    )


@pytest.mark.parametrize("kind", side_effects()[0])
def test_a_side_effect_is_refused_or_happens_once_for_each_parameter(kind):
    functions, count = side_effects()
    (p,) = vectors(1)
    with pytest.raises(fp.RuleError, match="outside"):
        fp.rule(functions[kind])(p)
    assert count() == 0
    fp.rule(fallback=True)(functions[kind])(p)
    assert count() == len(p.names)


def test_other_sources_of_new_values_are_refused():
    generator, counter = np.random.default_rng(0), itertools.count()
    for function in [
        lambda p: p * random.random(),
        lambda p: p * np.random.randn(),
        lambda p: p * generator.normal(),
        lambda p: p * next(counter),
    ]:
        with pytest.raises(fp.RuleError, match="has a state of its own"):
            fp.rule(function)(*vectors(1))


def test_a_method_may_change_what_the_rule_made_but_not_draw_numbers():
    class Source:
        def __init__(self):
            self.generator, self.counter, self.terms = random.Random(0), itertools.count(), []

        def draw(self):
            return self.generator.random()

        def count(self):
            return next(self.counter)

        def add(self, x):
            self.terms.append(x)
            return sum(self.terms)

    source = Source()
    assert_means_its_loop(lambda p: Source().add(p))
    for function in [lambda p: p * source.draw(), lambda p: p * source.count()]:
        with pytest.raises(fp.RuleError, match="lives outside"):
            fp.rule(function)(*vectors(1))


def test_a_tensor_from_outside_is_refused():
    mask = torch.ones(3)
    with pytest.raises(fp.RuleError, match="(?s)does not come from its arguments.*as a Vector"):
        fp.rule(lambda p: p * mask)(*vectors(1, [(3,)]))


def test_a_cached_number_from_another_call_is_refused():
    correction = functools.cache(lambda step: 1 - 0.9**step)
    rule, (p,) = fp.rule(lambda p, *, step: p / correction(step)), vectors(1)
    with pytest.raises(fp.RuleError, match="left behind"):
        rule(p, step=1)
        rule(p, step=1)


def test_pow_of_a_keyword_keeps_its_modulus():
    @fp.rule
    def cycle(p, *, step):
        p.fill_(pow(step, 2, 5))

    vector = fp.Vector({"w": torch.zeros(1)})
    for step in range(5):
        cycle(vector, step=step)
        assert vector["w"].item() == step**2 % 5

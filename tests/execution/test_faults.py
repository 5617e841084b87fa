"""Threads, forks, Ctrl-C and long runs."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_same, bag, convnet, give_gradients, mlp, state_of
from zoo import overlapping, zoo

import flatparams as fp
from flatparams.model import packing

ROOT = Path(__file__).parents[2]


@pytest.fixture
def restless():
    """Threads take turns as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def in_threads(work, count=4):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(count)))


@pytest.mark.usefixtures("restless")
@pytest.mark.parametrize("size", [5, 200_000])
def test_threads_with_models_of_one_shape_do_not_mix_them_up(size, device):
    @fp.rule
    def shift(p, *, by):
        p += by if by % 2 else 2 * by

    def work(number):
        flat = fp.flatten(bag((size,), (3,), device=device)).zero_()
        for _ in range(30):
            with flat.preserved():
                assert flat.fill_(number).sum() == number * (size + 3)
            shift(flat, by=number)
            fp.average([flat, flat.clone().add_(2)], out=flat)
        return flat.to_vector().unique().tolist()

    assert in_threads(work) == [[30], [60], [150], [120]]


@pytest.mark.usefixtures("restless")
def test_threads_share_one_flatparams_and_one_index():
    model = bag(*[(70_000,)] * 4)
    flats = in_threads(lambda _: fp.flatten(model))
    assert all(flat is flats[0] for flat in flats)
    flat = flats[0].zero_()
    model.double()
    where = flat.index(dict.fromkeys(flat.names, 0))

    def work(number):
        assert flat.tensor.dtype == torch.float64
        for step in range(1, 50):
            flat.select(str(number)).add_(1)
            assert flat[where][number] == flat.clone()[where][number] == step

    in_threads(work)
    assert flat.tensor.eq(49).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_child_computes_after_its_parent_has_used_threads(shared):
    model = bag((1 << 20,))
    flat = fp.flatten(model).fill_(1)
    if shared:
        model.share_memory()

    @fp.rule
    def triple(p):
        p *= 3

    def child():
        flat.mul_(1)
        # Torch's own operations would hang in OpenMP without this, as they do in any forked child.
        torch.set_num_threads(1)
        triple(flat.add_(1))
        assert fp.average([flat, fp.flatten(bag((1 << 20,))).zero_()]).sum() == 3 << 20

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == 0
    assert flat.sum() == (6 if shared else 1) << 20


def interrupted(call, at, files):
    """Runs `call` with Ctrl-C before the line numbered `at` of those that it runs in `files`. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.endswith(files) else None)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        # A signal is not handled between the end of a `with` block and its exit, but a trace function is called there.
        while packing.moving._is_owned():
            packing.moving.release()
    return False


@pytest.mark.parametrize("action", ["flatten", "repack", "release"])
def test_ctrl_c_at_any_line_moves_every_parameter_or_none(action):
    for at in itertools.count():
        model = overlapping()
        flat = None if action == "flatten" else fp.flatten(model)
        if action == "repack":
            model.apart.data = model.apart.data.clone()
        before, kept = state_of(model), [parameter.untyped_storage() for parameter in model.parameters()]
        calls = {"flatten": lambda: fp.flatten(model), "repack": lambda: flat.tensor, "release": lambda: flat.release()}  # noqa: B023
        if not interrupted(calls[action], at, ("packing.py",)):
            break
        assert_same(model, before)
        assert len({old is new.untyped_storage() for old, new in zip(kept, model.parameters())}) == 1
        assert model.high.data_ptr() == model.low[1, 1].data_ptr() == model.turned[1, 1].data_ptr()
        assert fp.flatten(model).tensor.fill_(1).sum() == 13 and model.turned.eq(1).all() and model.apart.eq(1).all()
    assert at > 50


def test_ctrl_c_while_preserved_restores_still_brings_the_weights_back():
    model = convnet()
    flat, before = fp.flatten(model), state_of(model)
    for at in itertools.count():
        block = flat.preserved()
        block.__enter__().zero_()
        stopped = interrupted(lambda: block.__exit__(None, None, None), at, ("routine.py", "plan.py"))  # noqa: B023
        assert_same(model, before)
        if not stopped:
            break
    assert at > 2


def use(flat):
    flat -= 1e-3 * flat.grad
    with flat.preserved():
        flat[flat.index({"turned": 0})] += 1
        flat["turned"][0] += flat.tensor[0] + flat.grad.tensor[0]
    fp.average([flat.select("norm.*").clone(), flat.snapshot()])


def test_deleting_a_model_and_its_flatparams_frees_them_without_the_collector():
    def run():
        model = zoo()
        give_gradients(model)
        use(flat := fp.flatten(model))
        flat.add_(model)
        return [weakref.ref(each) for each in (model, flat, model.turned, flat._packing.home.buffers[0])]

    run()
    gc.disable()
    try:
        assert [reference() for reference in run()] == [None] * 4
    finally:
        gc.enable()


def heap_bytes():
    """What malloc has handed out. Resident memory would also move with the kernel's huge pages."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("fields", ctypes.c_size_t * 10)]})
    fields = mallinfo().fields
    return fields[4] + fields[7]  # hblkhd, in mappings of their own, and uordblks


def growth(work, rounds):
    """The Python objects and heap bytes that `rounds` calls add, after a tenth as many."""
    sizes = []
    for count in (rounds // 10, rounds):
        for _ in range(count):
            work()
        gc.collect()
        # Python's cache of attribute lookups keeps up to 4,096 names alive.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        sizes.append((sys.getallocatedblocks(), heap_bytes()))
    return [after - before for before, after in zip(*sizes)]


@pytest.mark.parametrize("steps", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_steps_leak_nothing(steps):
    model, rates = mlp(), itertools.count(1000)
    flat, optimizer = fp.flatten(model), fp.optim.AdamW(model)
    where = flat.index({"0.bias": [1, 2]})

    def step():
        flat.grad = None
        model[0].bias.grad = torch.ones(8)
        optimizer.param_groups[0]["lr"] = rate = 1 / next(rates)
        optimizer.step()
        with flat.preserved():
            flat.sub_(rate * flat.grad).tensor.mul_(flat.norm())
            flat[where] += flat.grad[where]

    objects, size = growth(step, steps)
    assert objects < 100 and size < 64 << 10


@pytest.mark.parametrize("rounds", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_flattening_and_deleting_leaks_nothing(rounds):
    def one_round():
        model = zoo()
        model.large = torch.nn.Linear(128, 128)
        give_gradients(model)
        use(fp.flatten(model))

    objects, size = growth(one_round, rounds)
    # A round that leaked its buffer would add 64 KB.
    assert objects < 100 and size < 256 << 10


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="preloads GCC's sanitizer")
def test_the_runtime_is_clean_under_address_sanitizer(tmp_path):
    site = tmp_path / "site"
    settings = ["cmake.define.FLATPARAMS_ASAN=ON", f"build-dir={tmp_path / 'build'}", "install.strip=false"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-deps", "--target", site]
    subprocess.run([*install, *(f"-C{setting}" for setting in settings), ROOT], check=True)
    # The C++ library is loaded early too, or the sanitizer cannot intercept exceptions.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # -S skips the editable install's import hook, so that the sanitized build is the one imported.
    paths = dict.fromkeys([str(site), sysconfig.get_path("purelib"), *(p for p in sys.path if "site-packages" in p)])
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    names = ("engines", "axes", "sequences", "indexing", "average", "ranks")
    suites = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in names]
    program = (
        "import sys, pytest, flatparams._runtime as runtime;"
        "assert b'__asan_init' in open(runtime.__file__, 'rb').read();"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-S", "-c", program, "-q", "-s", "-p", "no:cacheprovider", *suites]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)

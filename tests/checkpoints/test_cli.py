import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from files import mean, save, save_all, states, tree
from safetensors.torch import load_file
from support import assert_same
from typer.testing import CliRunner

import flatparams as fp
from bench.files import COMMAND, run
from flatparams.cli import app
from flatparams.merging.methods import METHODS

ROOT = Path(__file__).parents[2]


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_help_and_version():
    assert call("--version").stdout == f"flatparams {fp.__version__}\n"
    for command in ("average", "merge", "posthoc", "diff", "inspect"):
        assert f"flatparams {command} " in call(command, "--help").stdout.partition("Examples:")[2]
    assert all(method in call("merge", "-h").stdout for method in METHODS)


@pytest.mark.parametrize("weights", ["1,2,7", "1, 2, 7", " 1 2 7 ", "[0.1, .2, 7e-1]", "1;2;7", "1,2,7,"])
def test_average_as_people_type_it(tmp_path, weights):
    contents = states(dtype=torch.bfloat16)
    paths = [
        save(state, tmp_path / "mes modèles" / name)
        for state, name in zip(contents, ("é 1.SAFETENSORS", "[b].PT", "c"))
    ]
    done = call("average", *paths, "-o", tmp_path / "la moyenne.PTH", "--weights", weights, "--dtype", "FP32")
    assert (done.exit_code, done.stderr) == (0, "")
    assert done.stdout.startswith("Averaged 3 checkpoints into ")
    assert [line.split(maxsplit=1)[1] for line in done.stdout.splitlines()[2:]] == list(map(str, paths))
    assert_same(torch.load(tmp_path / "la moyenne.PTH"), mean(contents, [1, 2, 7], torch.float32))


@pytest.mark.parametrize("weights", ["0,5 0,5", "0,5;0,5", "0,5, 0,5", "1,,2", "a,b", "", "1,nan", "1"])
def test_unclear_weights_are_refused(tmp_path, weights):
    done = call("average", *save_all(states(2), tmp_path), "-o", tmp_path / "out", "--weights", weights)
    assert done.exit_code == 1 and "weights" in done.stderr and done.stderr.count("\n") == 1


def test_merge_and_last(tmp_path):
    contents = states()
    paths = [save(state, tmp_path / f"step{step}.safetensors") for state, step in zip(contents, (500, 1000, 3000))]
    done = call(
        "merge", tmp_path, "--last", 2, "--method", "ties", "--base", paths[0], "--density", 0.5, "-o", tmp_path / "out"
    )
    assert "(step1000.safetensors to step3000.safetensors)" in done.stdout
    assert_same(load_file(tmp_path / "out"), fp.merge(contents[1:], method="ties", base=contents[0], density=0.5))
    assert "base" in call("merge", *paths, "--method", "ties", "-o", tmp_path / "none").stderr


def test_posthoc(tmp_path):
    model, paths = torch.nn.Linear(2, 2), []
    ema = fp.EMA(model, sigma_rel=0.1)
    for step in range(1, 9):
        fp.flatten(model).fill_(step)
        ema.update()
        paths.append(save(ema.state_dict(), tmp_path / f"ema{step}.pt"))
    expected = torch.load(paths[5])["weights"]
    assert call("posthoc", *paths, "--sigma-rel", 0.1, "--count", 6, "-o", tmp_path / "out.safetensors").exit_code == 0
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), dict(expected))


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}


DAMAGED = {
    "no such file": None,
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "truncated: 'w'": raw(entry(), bytes(7)),
    "truncated: its header": raw(entry())[:20],
    "unknown dtype 'F7'": raw(entry("F7"), bytes(8)),
    "impossible shape": raw(entry(shape=[-2]), bytes(8)),
    "2**34": raw(entry(shape=[2**40, 0]), bytes(8)),
    "entry for 'w' is malformed": raw({"w": 3}),
    "not a valid safetensors": raw(entry() | {"overlaps": entry()["w"]}, bytes(8)),
    "limit is 100000000": (1 << 40).to_bytes(8, "little") + b"{}",
    "nested more than 64": raw(b'{"w":' + b"[" * 70 + b"]" * 70 + b"}"),
    "no tensors": raw({}),
    "GGUF file": b"GGUF\x03" + bytes(60),
    "ONNX graph": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0",
    "<!DOCTYPE": b"<!DOCTYPE html><title>Sign in</title>",
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_bad_file_gives_one_line(tmp_path, cause):
    good, bad = save({"w": torch.ones(2)}, tmp_path / "good.safetensors"), tmp_path / "bad.safetensors"
    if DAMAGED[cause] is not None:
        bad.write_bytes(DAMAGED[cause])
    before = tree(tmp_path)
    for arguments in (("average", good, bad, "-o", tmp_path / "out"), ("diff", good, bad), ("inspect", bad, "--json")):
        done = call(*arguments)
        assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert str(bad) in done.stderr and cause in done.stderr
    assert tree(tmp_path) == before


@pytest.mark.slow
def test_a_file_larger_than_memory_opens(tmp_path):
    size = 1 << 36
    header = {name: entry(shape=[size // 4], offsets=[at * size, (at + 1) * size])["w"] for at, name in enumerate("ab")}
    with (tmp_path / "sparse").open("wb") as stream:
        stream.truncate(stream.write(raw(json.dumps(header).encode().ljust(248))) + 2 * size)
    assert fp.checkpoints.open(tmp_path / "sparse")["b"][-1] == 0
    assert "137.4 GB" in call("inspect", tmp_path / "sparse").stdout
    (tmp_path / "sparse").unlink()


def test_names_from_files_print_as_plain_text(tmp_path):
    name = "[bold]é\x1b[2J\n\u202e:smile:"
    a = save({name: torch.ones(2)}, tmp_path / "a.safetensors", metadata={name: name})
    b, c = save({name: torch.zeros(2)}, tmp_path / "b.pt"), save({name: torch.zeros(3)}, tmp_path / "c.pt")
    for arguments in (("inspect", a), ("diff", a, b), ("diff", a, c), ("average", a, c, "-o", tmp_path / "out")):
        output = call(*arguments).output
        assert r"[bold]é\x1b[2J\n\u202e:smile:" in output and "\x1b" not in output
    assert json.loads(call("inspect", a, "--json").stdout) == fp.checkpoints.inspect(a)
    assert json.loads(call("diff", a, b, "--json").stdout) == fp.checkpoints.diff(a, b)


def test_the_real_command_draws_a_bar_on_a_terminal_and_imports_little(tmp_path):
    pty = pytest.importorskip("pty")
    paths = save_all(states(2), tmp_path, ".pt")
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from flatparams.cli import main; main()"
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", script, "average", *paths, "-o", tmp_path / "out"]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, text=True, check=True, env=os.environ | {"TERM": "xterm"}
    )
    assert b"100%" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert done.stdout.startswith("Averaged 2")
    assert not {"torch._dynamo", "transformers", "triton", "tensorflow", "sympy"} & set(done.stdout.split())


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_inputs(tmp_path):
    path = save({"w": torch.randn(1 << 25).bfloat16().repeat(4)}, tmp_path / "in.safetensors")
    base = save({"w": torch.zeros(1 << 27, dtype=torch.bfloat16)}, tmp_path / "base.safetensors")
    _, bare = run([sys.executable, "-c", "import torch"])
    for command in (["average"], ["merge", "--method", "ties", "--base", base]):
        two, twenty = (run([*COMMAND, *command, *[path] * count, "-o", tmp_path / "out", "-f"])[1] for count in (2, 20))
        assert twenty < two + 30 and max(two, twenty) < bare + 300


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_output(tmp_path, number):
    path = save({"w": torch.ones(1 << 25)}, tmp_path / "in.safetensors")
    command = [*COMMAND, "average", *[path] * 100, "-o", tmp_path / "out"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not any(tmp_path.rglob("out")):
            time.sleep(0.01)
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 128 + number and list(tmp_path.iterdir()) == [path]


def test_help_does_not_import_torch():
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import flatparams_command as c; c.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True, cwd=ROOT
    )
    assert "Examples:" in done.stdout and "torch" not in done.stdout.splitlines()[-1].split()


@pytest.mark.parametrize(
    "typed", [["--weights", "1", "2", "7"], ["--weights=1", "2", "7"], ["--weights", "1,", "2,", "7"]]
)
def test_a_quoted_pattern_and_weights_with_spaces(tmp_path, typed):
    contents = states()
    paths = [save(state, tmp_path / f"step-{step}.pt") for step, state in enumerate(contents, 9)]
    done = call("average", *typed, tmp_path / "step-*.pt", "-o", tmp_path / "out")
    assert_same(torch.load(tmp_path / "out"), mean(contents, [1, 2, 7]))
    assert [line.split() for line in done.stdout.splitlines()[2:]] == [[w, str(p)] for w, p in zip("127", paths)]
    assert "none matches" in call("average", tmp_path / "epoch-*.pt", "-o", tmp_path / "none").stderr


def test_options_that_repeat(tmp_path):
    contents = [dict(zip("abc", states(3))) for _ in range(2)]
    options = ["--key", "a", "--key", "b", "--exclude", "0.*", "--exclude", "b.1.bias"]
    assert call("average", *save_all(contents, tmp_path, ".pt"), "-o", tmp_path / "out", *options).exit_code == 0
    expected = contents[0] | {key: mean([each[key] for each in contents]) for key in "ab"}
    for key, name in (("a", "0.weight"), ("a", "0.bias"), ("b", "0.weight"), ("b", "0.bias"), ("b", "1.bias")):
        expected[key][name] = contents[0][key][name]
    assert_same(torch.load(tmp_path / "out"), expected)


def test_a_name_that_is_no_file_may_be_a_model_on_the_hub(tmp_path, monkeypatch):
    hub, state, asked = pytest.importorskip("huggingface_hub"), states(1)[0], []
    snapshot = save(state, tmp_path / "models--owner--name/snapshots" / ("0" * 40) / "model.safetensors").parent
    monkeypatch.setattr(
        hub, "snapshot_download", lambda *args, revision, **_: asked.append((*args, revision)) or snapshot
    )
    monkeypatch.chdir(tmp_path)
    summary = fp.checkpoints.average(["owner/name", "hf://name@v1"], "out")
    assert_same(load_file("out/model.safetensors"), state)
    assert summary.recipe["inputs"] == ["name", "name"]
    assert "type hf://gpt2" in call("inspect", "gpt2").stderr
    assert all("no such file" in call("inspect", name).stderr for name in ("out/absent", "run/best.pt", "./a/b"))
    assert asked == [("owner/name", None), ("name", "v1")]

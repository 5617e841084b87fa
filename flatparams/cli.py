"""The `flatparams` command. It imports the library only when there is work, and rich only to draw on a terminal."""

import atexit
import gc
import importlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

app = typer.Typer(
    name="flatparams",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Inputs = Annotated[
    list[str],
    typer.Argument(help="Files, folders, patterns or models' ids on the Hugging Face hub, in any mixture."),
]
Input = Annotated[str, typer.Argument(help="A file, a folder, or a model's id on the Hugging Face hub.")]
Out = Annotated[
    str,
    typer.Option(
        "--out", "--output", "-o", metavar="PATH", help="Has the template's format, unless its suffix names another."
    ),
]
Weights = Annotated[str | None, typer.Option(metavar="1,2,7", help="One for each input. Equal by default.")]
Last = Annotated[int | None, typer.Option(metavar="N", help="Take the N highest steps in a run's folder.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="NAME", help="bfloat16, float16, float32 or float64. Integers keep theirs.")
]
Key = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Take only this set of a file's weights. May be repeated.")
]
Include = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Combine only these tensors. The rest are the template's.")
]
Exclude = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Take these tensors from the template.")]
Missing = Annotated[str, typer.Option(metavar="error|keep|drop", help="For weights that only some inputs have.")]
IgnoreConfig = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="Combine models although their configs differ in this key.")
]
Resumable = Annotated[
    bool | None,
    typer.Option(
        "--resumable/--no-resumable",
        help="Take a folder's optimizer and trainer state along. By default, if the inputs are steps of one run.",
    ),
]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def _library() -> Any:
    return importlib.import_module("flatparams")


def _plain(text: object) -> str:
    """Names come from files, so control characters are spelt out and cannot reach the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def _say(text: object, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(_plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _table(rows: Sequence[Sequence[object]]) -> None:
    """The last column, a name of any length, is not padded."""
    cells = [list(map(_plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for *row, last in cells:
        _say("  ".join([*map(str.ljust, row, widths), last]))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.{min(power, 1)}f} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def _numbers(option: str, text: str) -> Any:
    """A list of numbers, or JSON for values by glob and by layer."""
    if re.search(r"\{|\[.*\[", text, re.S):
        try:
            return json.loads(text)
        except ValueError as error:
            raise ValueError(
                f"""--{option} takes JSON, as in '{{"*mlp*": 0.5, "*": 1}}'; got {text!r} ({error})."""
            ) from None
    listed = text.strip().strip("[]()").strip().rstrip(",;")
    separators = r"\s*[,;]\s*|\s+"
    if re.search(r"\d,\d", listed) and re.search(r";|\d\s+[-+.\d]", listed):
        raise ValueError(f"--{option} {text!r} may have decimal commas. Use points, as in 0.25,0.75.")
    try:
        return [float(number) for number in re.split(separators, listed)]
    except ValueError:
        raise ValueError(f"--{option} takes numbers with commas between them, as in 1,2,7; got {text!r}.") from None


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError, MemoryError, RecursionError) as error:
        cause = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}."
        _say(f"flatparams: {cause}", err=True)
        raise typer.Exit(1) from None


def _report(summary: Any, done: str, start: float) -> None:
    for note in summary.notes:
        _say(f"flatparams: note: {note}", err=True)
    contents = f"{_count(summary.tensors, 'tensor')}, {_size(summary.nbytes)}"
    _say(f"{done} into {summary.path}: {contents}, {time.perf_counter() - start:.1f} s")


def _write(combine: Callable[..., Any], done: str, /, inputs: list[str] | None, **options: Any) -> None:
    """A command's options are the function's keywords."""
    start = time.perf_counter()
    if len(options.get("key") or ()) == 1:
        (options["key"],) = options["key"]
    with _one_line_errors(), _progress_bar(combine.__name__) as progress:
        for option in ("weights", "density", "t"):
            if options.get(option) is not None:
                found = _numbers(option, options[option])
                # One density is for every input, and one t for every layer.
                options[option] = found[0] if option != "weights" and type(found) is list and not found[1:] else found
        summary = combine(inputs or [], progress=progress, **options)
    count = _count(len(summary.inputs), "checkpoint")
    if options.get("last"):
        count += f" ({summary.inputs[0].name} to {summary.inputs[-1].name})"
    _report(summary, f"{done} {count}", start)
    # A shell puts checkpoint-10 before checkpoint-9, which shows only here.
    given = summary.recipe.get("weights")
    given = given if isinstance(given, list) and len(given) == len(summary.inputs) else ["-"] * len(summary.inputs)
    shown = (format(weight, "g") if isinstance(weight, float) else weight for weight in given)
    _table([("weight", "input"), *zip(shown, summary.inputs)])


class _Combining(TyperCommand):
    """Takes `--weights 0.3 0.7`, whose second number would otherwise be an input."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            follows = joined[-2:-1] == ["--weights"] or (joined and joined[-1].startswith("--weights="))
            if follows and re.fullmatch(r"[-+]?[\d.][-+\d.,;eE]*\]?", word) and not os.path.lexists(word):
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _version(asked: bool) -> None:
    if asked:
        _say(f"flatparams {_library().__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Average, merge, compare and inspect checkpoints of any size. No pickled code is run.

    It reads safetensors, torch, Hugging Face, diffusers, DCP, Keras, TensorFlow and NumPy checkpoints.

    \b
    Examples:
      flatparams average a.safetensors b.safetensors -o mean.safetensors
      flatparams average runs/bert --last 5 -o bert-mean
      flatparams merge math code --method ties --base pretrained -o merged
      flatparams diff pretrained math
    """


@app.command(cls=_Combining)
def average(
    inputs: Inputs,
    out: Out,
    weights: Weights = None,
    normalize: Annotated[bool, typer.Option(help="Divide the weights by their sum.")] = True,
    schedule: Annotated[
        str | None, typer.Option(metavar="linear|cosine|sqrt", help="Imitate this decay of the learning rate.")
    ] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Cut a mean of LoRA adapters to this rank.")] = None,
    last: Last = None,
    dtype: Dtype = None,
    key: Key = None,
    include: Include = None,
    exclude: Exclude = None,
    missing: Missing = "error",
    ignore_config: IgnoreConfig = None,
    resumable: Resumable = None,
    force: Force = False,
) -> None:
    """Write the weighted mean of checkpoints.

    The output is the template with other numbers: the first input, or under --last the newest.
    Sums are in float64 and rounded once. Integers are copied from the last input.

    \b
    Examples:
      flatparams average a.pt b.pt c.pt -o mean.pt --weights 1,2,7
      flatparams average runs/bert --last 5 -o bert-mean --dtype bfloat16
      flatparams average runs/llama --last 8 --schedule sqrt -o annealed
      flatparams average lora-a lora-b --rank 16 -o lora-mean
      flatparams average epoch-*.ckpt --key state_dict_ema -o mean.safetensors
    """
    _write(_library().checkpoints.average, "Averaged", **locals())


@app.command(cls=_Combining)
def merge(
    out: Out,
    inputs: Annotated[list[str] | None, typer.Argument(help="Fine-tunes or LoRA adapters. None with --recipe.")] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="task_arithmetic (the default), ties, dare, dare_linear, dare_ties, model_stock, linear or slerp.",
        ),
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="PATH", help="The model that they were tuned from.")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="FILE", help="A mergekit YAML file to run.")] = None,
    weights: Weights = None,
    density: Annotated[
        str | None, typer.Option(metavar="0.2", help="The share of changes that TIES or DARE keeps.")
    ] = None,
    t: Annotated[
        str | None, typer.Option("--t", "-t", metavar="0.5", help="For SLERP: 0 is the first input, 1 the second.")
    ] = None,
    normalize: Annotated[
        bool | None, typer.Option("--normalize/--no-normalize", help="Divide by the weights' sum, as mergekit does.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="For DARE. By default one is drawn and recorded.")] = None,
    last: Last = None,
    dtype: Dtype = None,
    key: Key = None,
    include: Include = None,
    exclude: Exclude = None,
    missing: Missing = "error",
    ignore_config: IgnoreConfig = None,
    resumable: Resumable = None,
    force: Force = False,
) -> None:
    """Merge fine-tunes, fold LoRA adapters into their base, or run a mergekit recipe.

    --weights, --density and -t also take JSON with values by glob, as in '{"*mlp*": 0.5, "*": 1}'.

    \b
    Examples:
      flatparams merge math code --method ties --base pretrained --density 0.2 -o merged
      flatparams merge math code --method dare --base pretrained --weights 0.6,0.4 --seed 0 -o merged
      flatparams merge a.safetensors b.safetensors --method slerp -t 0.3 -o merged.safetensors
      flatparams merge my-lora --base pretrained -o folded
      flatparams merge --recipe mergekit.yml -o merged
    """
    method = method and method.lower().replace("-", "_")
    _write(_library().checkpoints.merge, "Merged", **locals())


@app.command()
def posthoc(
    states: Annotated[
        list[str], typer.Argument(help="Files that hold the state dicts of such averages, from one run.")
    ],
    out: Annotated[str, typer.Option("--out", "--output", "-o", metavar="PATH", help="A safetensors or torch file.")],
    sigma_rel: Annotated[float, typer.Option(metavar="X", help="The width of the average, as a share of the run.")],
    count: Annotated[
        int | None, typer.Option(metavar="N", help="The number of updates at which it is wanted. By default, the last.")
    ] = None,
    dtype: Dtype = None,
    force: Force = False,
) -> None:
    """Write an EMA of a width that was never kept, from saved states of fp.EMA(sigma_rel=...).

    \b
    Examples:
      flatparams posthoc run/checkpoint-*/ema*.pt --sigma-rel 0.07 -o ema.safetensors
    """
    start = time.perf_counter()
    with _one_line_errors():
        summary = _library().checkpoints.posthoc(states, out, sigma_rel, count=count, dtype=dtype, force=force)
    _report(summary, f"Fitted {_count(len(summary.inputs), 'file')}", start)


def _figure(value: float | None, spec: str = ".4g") -> str:
    return "-" if value is None else format(value, spec)


def _form(tensor: dict[str, Any] | None) -> str:
    return f"{tensor['dtype']} {tuple(tensor['shape'])}" if tensor else "missing"


@app.command()
def diff(a: Input, b: Input, key: Key = None, as_json: Json = False) -> None:
    """List distances between tensors, and mismatches.

    \b
    Examples:
      flatparams diff pretrained fine-tuned | head
      flatparams diff a.pt b.safetensors --json
    """
    with _one_line_errors(), _progress_bar("diff") as progress:
        report = _library().checkpoints.diff(a, b, key=key, progress=progress)
    if as_json:
        return print(json.dumps(report, indent=2))
    changed = [each for each in report["tensors"] if each["distance"] != 0]
    _say(
        f"{len(changed):,} of {_count(len(report['tensors']), 'tensor')} differ: "
        f"distance {_figure(report['distance'])}, cosine {_figure(report['cosine'], '.6f')}; "
        f"{len(report['mismatches']):,} mismatched"
    )
    if report["mismatches"]:
        print()
        _table([(a, b, "mismatch"), *((_form(m["a"]), _form(m["b"]), m["name"]) for m in report["mismatches"])])
    if changed:
        specs = {"distance": ".4g", "relative": ".4g", "cosine": ".6f", "max_abs": ".4g"}
        print()
        _table(
            [(*specs, "tensor"), *((*(_figure(t[k], spec) for k, spec in specs.items()), t["name"]) for t in changed)]
        )


@app.command()
def inspect(path: Input, key: Key = None, as_json: Json = False) -> None:
    """List a checkpoint's format, metadata and tensors.

    \b
    Examples:
      flatparams inspect model.safetensors
      flatparams inspect last.ckpt --key state_dict --json
    """
    with _one_line_errors():
        report = _library().checkpoints.inspect(path, key=key)
    if as_json:
        return print(json.dumps(report, indent=2))
    where = f", weights under {report['key']!r}" if report["key"] else ""
    contents = f"{_count(len(report['tensors']), 'tensor')}, {_count(report['numel'], 'element')}"
    _say(f"{report['path']}: {report['format']}{where}, {contents}, {_size(report['nbytes'])}")
    for name, value in report["metadata"].items():
        _say(f"{name}: {value}")
    print()
    tensors = [
        (t["dtype"], tuple(t["shape"]), t["name"] + (f" = {t['tied_to']}" if t["tied_to"] else ""))
        for t in report["tensors"]
    ]
    _table([("dtype", "shape", "tensor"), *tensors])


def main() -> None:
    # As Ctrl-C does, a scheduler's or a closed terminal's signal unwinds the stack, which removes a partial output.
    for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Otherwise the collector walks all of torch's objects, during the work and again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app()


if __name__ == "__main__":
    main()

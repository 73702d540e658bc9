"""What a command works on: an ONNX model, saved IR, or a training step from a Python file."""

import contextlib
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ipusim
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim.ir.errors import Error, suggest
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target

Shapes = dict[str, tuple[int, ...]]
_TRAINING = "(loss_fn, optimizer, params, batch), or a dictionary with fun and args"


def is_python(source: str) -> bool:
    return _file_and_function(source)[0].lower().endswith(".py")


def load_model(source: str, shapes: Shapes, target: Target, options: Options) -> Any:
    # One number is the shape of an input of one axis, or else the size of a named dimension.
    is_unclear = any(len(shape) == 1 for shape in shapes.values())
    inputs = ipusim.load(source).input_names if is_unclear else []
    bound = {n: s[0] if len(s) == 1 and n not in inputs else s for n, s in shapes.items()}
    return ipusim.load(source, shapes=bound, target=target, options=options)


def prepare(source: str, shapes: Shapes, target: Target, options: Options) -> Prepared:
    if source.lower().endswith(".json"):
        return Prepared(_load_ir(source, shapes), target, options)
    if not is_python(source):
        model = load_model(source, shapes, target, options)
        _require_bound(model.inputs)
        return model.inspect()
    if isinstance(loaded := load_python(source, shapes), Inference):
        return ipusim.jit(loaded.fun, target=target, options=options, **loaded.keywords).inspect(
            *loaded.args
        )
    loss_fn, optimizer, params, batch = loaded
    return ipusim.Trainer(loss_fn, optimizer, target=target, options=options).inspect(params, batch)


def _load_ir(source: str, shapes: Shapes) -> Program:
    if shapes:
        raise Error(f"--shape is for ONNX models. The shapes of {source} are fixed.")
    try:
        return ipusim.ir.from_json(Path(source).expanduser().read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot read {source}: {getattr(error, 'strerror', error)}.") from None
    except Error as error:
        raise Error(f"{source}: {error}") from None


def _require_bound(ports: Sequence[Any]) -> None:
    unbound = [p for p in ports if not all(isinstance(size, int) for size in p.shape or ())]
    if unbound:
        examples = (
            f"--shape {p.name}={','.join(str(n if isinstance(n, int) else 1) for n in p.shape)}"
            for p in unbound
        )
        raise Error(
            f"These inputs have unbound dimensions: {'; '.join(map(str, unbound))}. "
            f"Give their shapes, as in {' '.join(examples)}"
        )


class Inference(NamedTuple):
    fun: Callable[..., Any]
    args: Sequence[Any]
    keywords: dict[str, Any]  # for `ipusim.jit`


def load_python(source: str, shapes: Shapes) -> Any:
    """An `Inference`, or the four parts of a training step."""
    file, name = _file_and_function(source)
    if shapes:
        raise Error(f"--shape is for ONNX models. The batch that {source} returns has its shapes.")
    if not name:
        raise Error(f"Name the function too, as in {file}:training. It returns {_TRAINING}.")
    with as_script(file, []) as path:
        namespace = runpy.run_path(path, run_name=Path(path).stem)
        functions = [key for key, value in namespace.items() if callable(value) and key[0] != "_"]
        if not callable(namespace.get(name)):
            raise Error(f"{file} has no function {name!r}. {suggest(name, functions)}")
        training = namespace[name]()
    if isinstance(training, dict) and callable(training.get("fun")) and "args" in training:
        keywords = {key: value for key, value in training.items() if key not in ("fun", "args")}
        return Inference(training["fun"], training["args"], keywords)
    if not isinstance(training, tuple | list) or len(training) != 4 or not callable(training[0]):
        raise Error(f"{source} must return {_TRAINING}, but it returns {type(training).__name__}.")
    return training


@contextlib.contextmanager
def as_script(file: str, arguments: Sequence[str]) -> Iterator[str]:
    """`sys.argv` and `sys.path` as Python sets them for a script."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise Error(f"There is no Python file at {file}.")
    saved = sys.argv, sys.path[:]
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield str(path)
    finally:
        sys.argv, sys.path[:] = saved


def _file_and_function(source: str) -> tuple[str, str]:
    file, _, name = source.rpartition(":")
    return (file, name) if name.isidentifier() and file.lower().endswith(".py") else (source, "")

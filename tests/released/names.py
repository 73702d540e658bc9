"""Lists the public names and their parameters, and checks the package against such a listing.

`python -m tests.released.names` prints the listing, to be stored once for each release. Under a
[heading], a line is a name, with its parameters if it can be called; `=` marks those that have a
default. A class's members are indented below it.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import pkgutil
import re
import runpy
import sys
import textwrap
from inspect import Parameter
from unittest import mock

import numpy as np
import optax

import ipusim
from ipusim import popart

_MODULES = ("ir", "optimizers", "tiles", "fp8", "hosts", "compat", "onnx_backend", "popart")
# What `inspect` returns has more, which is not public.
_OF_INSPECT = ("at", "hash", "passes", "program", "report", "save", "text", "timings")
# Special methods that Python or a decorator supplies, or that only work behind the scenes.
_MACHINERY = re.compile(
    r"__(init|post_init|init_subclass|new|repr|dir|(get|set|del)attr|(get|set)state|getnewargs"
    r"|replace|annotate\w*|subclasshook)__"
)
_VARIADIC = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


@functools.cache
def returned_objects():
    """Objects that users meet only as results, so that their classes have no public name."""
    x = np.ones((2, 2), np.float32)
    compiled = ipusim.jit(lambda x: x @ x)
    report = compiled.report(x)
    trainer = ipusim.Trainer(lambda w, x: (x @ w).sum(), optax.sgd(0.1))
    return {
        "jit()": compiled,
        "pmap()": ipusim.pmap(lambda x: x),
        "custom_op()": ipusim.custom_op(lambda x: x),
        "inspect()": compiled.inspect(x),
        "Trainer.run()": trainer.run(trainer.init(x), x),
        "Report.ipus[]": report.ipus[0],
        "Report.ipus[].memory[]": report.ipus[0].memory[0],
        "Report.ipus[].live_tensors[]": report.ipus[0].live_tensors[0],
        "Report.ops[]": report.ops[0],
        "Report.steps[]": report.steps[0],
        "Report.timeline[]": report.timeline[0],
        "popart.Builder().aiOnnx": popart.Builder().aiOnnx,
        "popart.Builder().aiGraphcore": popart.Builder().aiGraphcore,
    }


def help_text(*command):
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["ipusim", *command, "--help"]),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("ipusim", run_name="__main__")
    return printed.getvalue()


def flags(*command):
    rows = re.findall(r"^  (-\S+(?: \S+)*)", help_text(*command), re.MULTILINE)
    return sorted({flag for row in rows for flag in re.findall(r"(?:^|, )(--?[\w-]+)", row)})


def members(cls):
    """Public methods, operators, fields and attributes, without those of foreign base classes."""
    if issubclass(cls, enum.Enum):
        return set(cls.__members__)
    found = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    operators = set()
    for base in filter(_is_ours, cls.__mro__):
        found |= {*vars(base), *_assigned_attributes(base)}
        operators |= {
            name
            for name, value in vars(base).items()
            if name.startswith("__") and inspect.isfunction(value)
        }
    public = {name for name in found if not name.startswith("_")}
    return public | {name for name in operators if not _MACHINERY.fullmatch(name)}


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("ipusim")


@functools.cache
def _assigned_attributes(cls):
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except OSError:  # a class that a function made
        return set()
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def signature(owner, name):
    """Of `owner.name` as users call it, without `self`. None if it has none to keep."""
    value = getattr(owner, name, None)
    if name.startswith("__") or not callable(value):
        return None
    if inspect.isclass(value):
        is_plain_error = issubclass(value, Exception) and not inspect.isfunction(value.__init__)
        if is_plain_error or issubclass(value, enum.Enum):
            return None
    found = inspect.signature(value)
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name)):
        return found.replace(parameters=list(found.parameters.values())[1:])
    return found


def spelt(found):
    """A signature without annotations, and without the values of its defaults."""
    bare = [
        Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else ...)
        for p in found.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def parsed(spelling):
    parameters, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for word in filter(None, spelling.strip("()").split(", ")):
        if word == "/":
            parameters = [p.replace(kind=Parameter.POSITIONAL_ONLY) for p in parameters]
        elif word.startswith("**"):
            parameters.append(Parameter(word[2:], Parameter.VAR_KEYWORD))
        elif word.startswith("*"):
            kind = Parameter.KEYWORD_ONLY
            if word != "*":
                parameters.append(Parameter(word[1:], Parameter.VAR_POSITIONAL))
        else:
            default = ... if word.endswith("=") else Parameter.empty
            parameters.append(Parameter(word.rstrip("="), kind, default=default))
    return inspect.Signature(parameters)


def accepts_the_same_calls(old, new):
    """Tries the fullest and the barest call, by position and by name."""
    kinds = [{p.kind for p in each.parameters.values()} for each in (old, new)]
    if (kinds[0] & _VARIADIC.keys()) - kinds[1]:
        return False
    fullest = [p for p in old.parameters.values() if p.kind not in _VARIADIC]
    barest = [p for p in fullest if p.default is p.empty]
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return all(
        _binds(new, given, positional)
        for given in (fullest, barest)
        for positional in (by_position, by_position[:1])
    )


def _binds(new, given, positional):
    args = [p for p in given if p.kind in positional]
    try:
        bound = new.bind(*args, **{p.name: p for p in given if p.kind not in positional})
    except TypeError:
        return False
    return all(
        value.name == name or value.kind is Parameter.POSITIONAL_ONLY
        for name, value in bound.arguments.items()
        if new.parameters[name].kind not in _VARIADIC
    )


def _line(owner, name):
    found = signature(owner, name) if _is_ours(getattr(owner, name, None)) else None
    return name if found is None else name + spelt(found)


def _public_modules():
    below = pkgutil.walk_packages(ipusim.popxl.__path__, "ipusim.popxl.")
    popxl = [found.name for found in below if "._" not in found.name]
    return ["ipusim", *(f"ipusim.{name}" for name in _MODULES), "ipusim.popxl", *popxl]


def listing():
    described = []  # what has several names is described under the first
    for heading in _public_modules():
        module = importlib.import_module(heading)
        yield f"[{heading}]"
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if any(value is other for other in described):
                yield name
                continue
            described.append(value)
            yield _line(module, name)
            if inspect.isclass(value) and _is_ours(value):
                yield from (f"  {_line(value, member)}" for member in sorted(members(value)))
    for heading, value in returned_objects().items():
        yield f"[{heading}]"
        names = _OF_INSPECT if heading == "inspect()" else dir(value)
        inherited = dir(tuple) if isinstance(value, tuple) else ()
        yield from (_line(value, n) for n in names if n[0] != "_" and n not in inherited)
    for command in ["", *re.findall(r"^    (\w+) ", help_text(), re.MULTILINE)]:
        yield f"[$ ipusim {command}".rstrip() + "]"
        yield from textwrap.wrap(" ".join(flags(*command.split())), 100, break_on_hyphens=False)


def sections(text):
    _, *pieces = re.split(r"^\[(.+)\]\n", text, flags=re.MULTILINE)
    return dict(zip(pieces[::2], map(str.splitlines, pieces[1::2]), strict=True))


def broken(heading, lines):
    """What is listed under a heading and is gone, or no longer takes the same calls."""
    if heading.startswith("$"):
        present = flags(*heading.split()[2:])
        return [f"{flag} is gone" for flag in " ".join(lines).split() if flag not in present]
    is_module = heading.startswith("ipusim")
    root = importlib.import_module(heading) if is_module else returned_objects()[heading]
    faults, parent = [], ""
    for line in lines:
        name, spelling = re.fullmatch(r" *(\w+)(.*)", line).groups()
        if line.startswith(" "):
            owner, label = getattr(root, parent, None), f"{parent}.{name}"
        else:
            owner, label, parent = root, name, name
        if not _has(owner, name):
            faults.append(f"{label} is gone")
        elif spelling and (now := signature(owner, name)) is None:
            faults.append(f"{label} cannot be called")
        elif spelling and not accepts_the_same_calls(parsed(spelling), now):
            faults.append(f"{label}{spelling} is now {spelt(now)}")
    return faults


def _has(owner, name):
    if not inspect.isclass(owner):
        return hasattr(owner, name)
    # Not hasattr: a class also has its metaclass's attributes, such as __call__ and __or__.
    inherited = (each for base in owner.__mro__[:-1] for each in vars(base))
    return name in {*members(owner), *inherited, *inspect.signature(owner.__init__).parameters}


if __name__ == "__main__":
    print("\n".join(listing()))

"""How the value that one shard holds relates to the whole tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import with_entry
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Spec

Method = Literal["loop", "static", "dynamic"]
METHODS = ("loop", "static", "dynamic")


@dataclass(frozen=True)
class Split:
    """Each shard holds an equal slice of `axis`.

    When a reshape has merged the axis into an outer one, it consists of `groups` runs, and each
    shard holds its slice of every run.
    """

    axis: int
    groups: int = 1


@dataclass(frozen=True)
class Offset:
    """Shard i holds the tensor plus `i * step`: for seeds and indices that must differ by shard."""

    step: int = 1


Form = Split | Offset | Reduce | None  # with None, every shard holds the whole tensor


@dataclass(frozen=True)
class Cut:
    """How one op runs as shards: the form of each operand and result, and what else changes."""

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    takes_index: bool = False  # the op's subgraphs take the shard's number as a last operand


def shard_spec(spec: Spec, form: Form, count: int) -> Spec:
    if not isinstance(form, Split):
        return spec
    return Spec(with_entry(spec.shape, form.axis, spec.shape[form.axis] // count), spec.dtype)


def flows(have: Form, want: Form) -> bool:
    """Whether a shard that holds one form of a tensor can make the other by itself."""
    return have is None or have == want


def check_method(method: str) -> None:
    if method not in METHODS:
        raise GraphError(f"Unknown sharding method {method!r}. {suggest(method, METHODS)}")


def check_count(count: object, what: str) -> None:
    if type(count) is not int or count < 1:
        raise GraphError(f"{what} must be a positive integer, not {count!r}.")

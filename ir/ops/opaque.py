"""The op for anything else, and what is known of the JAX primitives that become one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ipusim.ir.axes import Axis
from ipusim.ir.graph import Op, Spec, Trait
from ipusim.ir.ops.registry import define, elementwise_axes, untouched_axes

# These take operands of any shape, and treat all axes alike but for one at most.
ELEMENTWISE_PRIMITIVES = (
    *("bitcast_convert_type", "clz", "population_count", "nextafter", "reduce_precision"),
    *("bessel_i0e", "bessel_i1e", "digamma", "igamma", "igammac", "lgamma", "polygamma", "zeta"),
    *("abs", "complex", "conj", "imag", "real", "threefry2x32", "eq_to", "le_to", "lt_to"),
)
_ON_MATRICES = ("cholesky", "eigh", "householder_product", "lu", "qr", "svd", "triangular_solve")
_ON_KEYS = ("random_bits", "random_fold_in", "random_split")  # a key's words are the last axis
_ALONG_AN_AXIS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort", "top_k")
RANDOM_BITS = ("random_bits", "threefry2x32", "rng_bit_generator")
CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")
_TRAITS = {
    **dict.fromkeys(("cumsum", "cumprod"), Trait.ARITHMETIC),
    **dict.fromkeys((*RANDOM_BITS, "random_split", "random_gamma"), Trait.RANDOM),
}


@define("opaque", Trait.COMPUTE)
class Opaque(Op):
    name: str
    function: Callable[..., Any]  # in JAX, from the operands to a sequence of results
    results: tuple[Spec, ...]
    params: tuple[tuple[str, Any], ...] = ()  # its plain parameters, for printing and costing
    effects: bool = False
    cycles: int | None = None  # its author's estimate
    custom: bool = False  # a user has chosen its name, which therefore says nothing

    @property
    def primitive(self) -> str:
        return "" if self.custom else self.name

    @property
    def may_raise(self) -> bool:
        return self.effects or self.primitive in ("", "pure_callback")

    @property
    def title(self) -> str:
        return self.name

    @property
    def traits(self) -> frozenset[Trait]:
        traits = self._traits | {Trait.EFFECT} if self.effects else self._traits
        return traits | {_TRAITS[self.primitive]} if self.primitive in _TRAITS else traits

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return self.results

    def split_axes(self) -> Iterable[Axis]:
        params = dict(self.params)
        if self.primitive in ELEMENTWISE_PRIMITIVES and all(
            x.rank in (0, self.outputs[0].rank) for x in self.inputs
        ):
            yield from elementwise_axes(self)
        elif self.primitive in _ALONG_AN_AXIS:
            along = params.get("axis", params.get("dimension", -1)) % self.inputs[0].rank
            yield from untouched_axes(self, lambda axis: axis == along, len(self.inputs))
        elif self.primitive in _ON_MATRICES or self.primitive in _ON_KEYS:
            batch = self.inputs[0].shape[: -2 if self.primitive in _ON_MATRICES else -1]
            if all(x.shape[: len(batch)] == batch for x in (*self.inputs, *self.outputs)):
                yield from untouched_axes(self, lambda axis: axis >= len(batch), len(self.inputs))
        elif self.primitive == "fft" and "fft_lengths" in params:
            first = self.inputs[0].rank - len(params["fft_lengths"])
            yield from untouched_axes(self, lambda axis: axis >= first)

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        return {"results": tuple(results)}

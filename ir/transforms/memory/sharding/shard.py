"""One shard of a run of ops."""

from collections.abc import Callable, Mapping, Sequence

from ipusim.ir.axes import SUM
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Op, Tensor, constant
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, shard_spec
from ipusim.ir.transforms.memory.sharding.pieces import INDEX, Index, piece


class Shard:
    """Emits one shard's copy of ops, and knows its form of each tensor that they touch.

    `fetch` supplies the tensors that the ops do not make. `overrides` are changes of `Settings`.
    """

    def __init__(
        self,
        emitter: Emitter,
        index: Index,
        count: int,
        zeros: set[Tensor],
        fetch: Callable[[Tensor, Form], Tensor] | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self.emitter = emitter
        self.values: dict[tuple[Tensor, Form], Tensor] = {}
        self._index, self._count, self._zeros = index, count, zeros
        self._fetch, self._overrides = fetch, overrides or {}

    def run(self, ops: Sequence[Op], cuts: Mapping[Op, Cut]) -> None:
        """Emit `ops`. Those without a cut run whole."""
        copies: dict[Op, Op] = {}
        for op in ops:
            cut = cuts.get(op) or Cut((None,) * len(op.inputs), (None,) * len(op.outputs))
            with self.emitter.like(op, **self._overrides):
                copy = copies[op] = self._copy(op, cut)
            copy.after = tuple(copies[earlier] for earlier in op.after if earlier in copies)
            for old, new, form in zip(op.outputs, copy.outputs, cut.outputs, strict=True):
                if new.spec != shard_spec(old.spec, form, self._count):
                    raise GraphError(
                        f"A shard of {op} gives {new.spec}, which {form} over {self._count} "
                        f"shards cannot make into {old.spec}. Check the plan's axes."
                    )
                self.values[old, form] = new

    def value(self, tensor: Tensor, form: Form) -> Tensor:
        if (tensor, form) not in self.values:
            self.values[tensor, form] = self._make(tensor, form)
        return self.values[tensor, form]

    def _copy(self, op: Op, cut: Cut) -> Op:
        operands = list(map(self.value, op.inputs, cut.inputs))
        if cut.takes_index:
            index = self._index
            operands.append(constant(index, INDEX.dtype) if isinstance(index, int) else index)
        return self.emitter.emit(op.kind, operands, **{**op.attrs, **cut.attrs})

    def _make(self, tensor: Tensor, form: Form) -> Tensor:
        if form == SUM and tensor in self._zeros:
            return self.emitter.full(tensor.spec)
        whole = tensor if tensor.is_constant else self.values.get((tensor, None))
        if whole is not None:
            return piece(self.emitter, whole, form, self._index, self._count)
        assert self._fetch is not None
        return self._fetch(tensor, form)

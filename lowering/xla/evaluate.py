"""Runs a graph as JAX code: its ops in order, its control flow, and its off-chip buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Branch, Call, Loop
from ipusim.ir.ops.exchange import HostLoad, HostStore, RemoteStore, Transfer
from ipusim.ir.ports import Buffer
from ipusim.ir.transforms.distribute.pipelining import PIPELINE
from ipusim.ir.transforms.distribute.placement.places import ops_inside
from ipusim.lowering.xla.rules import RULES, Rule, apply

_Key = tuple[str, Buffer]  # ("data" or "cursor", buffer)


class Evaluator:
    """Traces graphs with a table of rules. It holds what the buffers contain meanwhile."""

    def __init__(
        self,
        overrides: Mapping[str, Rule] | None = None,
        buffers: Mapping[Buffer, Any] | None = None,
        shares_traces: bool = False,
        separated: Callable[[Array], Array] = lambda x: x,
    ) -> None:
        """`separated` gives each folded replica a copy of a value that they share."""
        self._shares_traces, self._separated = shares_traces, separated
        self._functions: dict[Graph, Callable[[Sequence[Array]], Sequence[Array]]] = {}
        self._rules: dict[str, Rule] = {
            **RULES,
            "call": self._call,
            "composite": lambda op, *operands: self.run(op.body, operands),
            "loop": self._loop,
            "if": self._if,
            "host_load": self._host_load,
            "host_store": self._host_store,
            "remote_load": self._load,
            "remote_store": self._store,
            **(overrides or {}),
        }
        self._state: dict[_Key, Any] = {}
        for buffer, data in (buffers or {}).items():
            self._state["data", buffer] = data
            self._state["cursor", buffer] = np.int32(0)

    def contents(self, buffer: Buffer) -> Array:
        return self._state["data", buffer]

    def run(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        """The values of `graph.results`."""
        values = dict(zip(graph.inputs, arguments, strict=True))

        def read(tensors: Sequence[Tensor]) -> list[Any]:
            return [tensor.data if tensor.is_constant else values[tensor] for tensor in tensors]

        for op in graph.ops:
            values.update(zip(op.outputs, self.apply(op, read(op.inputs)), strict=True))
        return read(graph.results)

    def apply(self, op: Op, operands: Sequence[Any]) -> Sequence[Array]:
        if op.kind not in self._rules:
            raise GraphError(f"{op} cannot run: no pass replaced it, and it has no JAX rule.")
        try:
            return apply(self._rules[op.kind], op, operands)
        except TypeError as error:  # JAX's way to refuse an operand's type
            raise GraphError(f"{op} cannot run: {error}") from error

    def _call(self, op: Call, *arguments: Array) -> Sequence[Array]:
        # A call keeps its derivative only in a program that JAX is about to differentiate.
        derivative = op.derivative
        if derivative:
            return derivative(*arguments)
        if not self._shares_traces:
            return self.run(op.body, arguments)
        if op.body not in self._functions:
            self._functions[op.body] = self._as_function(op)
        return self._functions[op.body](arguments)

    def _as_function(self, op: Call) -> Callable[[Sequence[Array]], Sequence[Array]]:
        """A jitted function is traced, batched and lowered once for all its calls."""
        body, changed = op.body, _changed_state(op)
        touched = dict.fromkeys(each.buffer for each in _transfers(op))
        keys = [(part, buffer) for buffer in touched for part in ("data", "cursor")]

        @jax.jit
        def subgraph(arguments: Sequence[Array], state: Sequence[Any]) -> Any:
            results, following = self._run_with(body, arguments, keys, state)
            return results, [following[keys.index(key)] for key in changed]

        def call(arguments: Sequence[Array]) -> Sequence[Array]:
            results, state = subgraph(arguments, [self._state[key] for key in keys])
            self._state.update(zip(changed, state, strict=True))
            return results

        return call

    def _loop(self, op: Loop, *operands: Array) -> Sequence[Array]:
        first, scanned, captured = op.parts(operands)
        keys = _changed_state(op)
        if op.role == PIPELINE:
            # Or vmap would find out stage by stage that they differ, and trace the body each time.
            first = [self._separated(x) if np.ndim(x) else x for x in first]

        def run(graph: Graph, carry: Any, entries: Sequence[Array] = ()) -> Any:
            values, state = carry
            return self._run_with(graph, [*values, *entries, *captured], keys, state)

        def trip(carry: Any, entries: Sequence[Array] = ()) -> Any:
            results, state = run(op.body, carry, entries)
            following, rows = op.result_parts(results)
            return (following, state), rows

        carry = (first, [self._state[key] for key in keys])
        if condition := op.condition:
            stacks: Sequence[Array] = []
            carry = lax.while_loop(lambda c: run(condition, c)[0][0], lambda c: trip(c)[0], carry)
        else:
            carry, stacks = lax.scan(trip, carry, scanned, op.count, op.reverse, op.unroll)
        self._state.update(zip(keys, carry[1], strict=True))
        return [*carry[0], *stacks]

    def _if(self, op: Branch, which: Array, *arguments: Array) -> Sequence[Array]:
        keys = _changed_state(op)
        branches = [
            lambda values, state, graph=graph: self._run_with(graph, values, keys, state)
            for graph in op.branches
        ]
        index = lax.convert_element_type(which, np.int32)
        results, state = lax.switch(index, branches, arguments, [self._state[k] for k in keys])
        self._state.update(zip(keys, state, strict=True))
        return results

    def _run_with(
        self, graph: Graph, arguments: Sequence[Any], keys: list[_Key], state: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """`run` as a pure function of some of the buffers' state, as JAX's control flow needs."""
        outer = self._state
        self._state = {**outer, **dict(zip(keys, state, strict=True))}
        try:
            return self.run(graph, arguments), [self._state[key] for key in keys]
        finally:
            self._state = outer

    def _load(self, op: Transfer, slot: Array) -> Array:
        return lax.dynamic_index_in_dim(self.contents(op.buffer), slot, keepdims=False)

    def _store(self, op: Transfer, slot: Array, x: Array) -> Sequence[Array]:
        buffer = op.buffer
        stored = lax.dynamic_update_index_in_dim(self.contents(buffer), jnp.asarray(x), slot, 0)
        self._state["data", buffer] = stored
        return []

    def _host_load(self, op: Transfer) -> Array:
        return self._load(op, self._advance(op.buffer))

    def _host_store(self, op: Transfer, x: Array) -> Sequence[Array]:
        return self._store(op, self._advance(op.buffer), x)

    def _advance(self, buffer: Buffer) -> Any:
        slot = self._state["cursor", buffer]
        self._state["cursor", buffer] = (slot + np.int32(1)) % np.int32(buffer.slots)
        return slot


def _transfers(op: Op) -> list[Transfer]:
    return [each for each in ops_inside(op) if isinstance(each, Transfer)]


def _changed_state(op: Op) -> list[_Key]:
    keys: dict[_Key, None] = {}
    for inner in _transfers(op):
        if isinstance(inner, HostLoad | HostStore):
            keys["cursor", inner.buffer] = None
        if isinstance(inner, HostStore | RemoteStore):
            keys["data", inner.buffer] = None
    return list(keys)

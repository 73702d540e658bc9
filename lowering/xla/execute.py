"""A prepared program as one JAX function of named values, over all its replicas."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from ipusim.ir.program import Buffer, Program
from ipusim.lowering.xla.host_passes.batch_blocks import in_batch_blocks
from ipusim.lowering.xla.host_passes.channels_last import with_channels_last
from ipusim.lowering.xla.collectives import DEVICE_AXIS, FOLD_AXIS, Replicas
from ipusim.lowering.xla.devices import on_every_device, replica_mesh
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.rules import Rule


class Results(NamedTuple):
    """With several replicas, every output has a leading replica axis. A host buffer that the
    program stores to is an output, with an axis of slots. `state` holds the variables and remote
    buffers that the program writes, in the shapes in which they were given."""

    outputs: dict[str, Any]
    state: dict[str, Array]


def execute(
    program: Program, given: Mapping[str, Any], overrides: Mapping[str, Rule] | None = None
) -> Results:
    """Run `program` on the values of its inputs and buffers, by name. JAX can trace this.

    A value is reshaped to the tensor or buffer that takes it. A remote buffer that is given no
    value starts as zeros.
    """
    if overrides is None:  # they may go by the very ops
        program = in_batch_blocks(with_channels_last(program))
    count = program.replicas
    values = dict(given)
    for name in program.sharded:
        flat = jnp.ravel(values[name])
        values[name] = jnp.pad(flat, (0, -flat.size % count)).reshape(count, -1)
    if count == 1:
        outputs, state = _run_replica(program, values, {**Replicas().rules(), **(overrides or {})})
    else:
        outputs, state = _run_replicas(program, values, overrides or {})
    for name, shape in program.sharded.items():
        if name in state:
            shards = on_every_device(state[name], replica_mesh(count))
            state[name] = shards.ravel()[: math.prod(shape)]
    return Results(outputs, {k: jnp.reshape(x, np.shape(given[k])) for k, x in state.items()})


def _run_replica(program: Program, values: dict[str, Any], rules: Mapping[str, Rule]) -> Results:
    def filled(buffer: Buffer) -> Array:
        shape = (buffer.slots, *buffer.shape)
        if buffer.name in values and (buffer.space == "remote" or buffer not in written):
            return jnp.reshape(values[buffer.name], shape)
        return jnp.zeros(shape, jax.dtypes.canonicalize_dtype(buffer.dtype))

    main = program.main
    written = {op.attrs["buffer"]: None for op in program.ops() if op.kind.endswith("_store")}
    evaluator = Evaluator(rules, {buffer: filled(buffer) for buffer in program.buffers()})
    arguments = [
        x if np.shape(x := values[tensor.name]) == tensor.shape else jnp.reshape(x, tensor.shape)
        for tensor in main.inputs
    ]
    results = evaluator.run(main, arguments)
    count = len(main.outputs)
    outputs = dict(zip(program.output_names, results[:count], strict=True))
    state = {v.name: x for v, x in zip(main.updates, results[count:], strict=True)}
    for buffer in written:
        if buffer.space == "host":
            outputs[buffer.name] = evaluator.contents(buffer)
        elif buffer.name in values:
            state[buffer.name] = evaluator.contents(buffer)
    return Results(outputs, state)


def _run_replicas(
    program: Program, values: dict[str, Any], overrides: Mapping[str, Rule]
) -> Results:
    mesh = replica_mesh(program.replicas)
    replicas = Replicas(mesh.size, program.replicas // mesh.size)
    rules = {**replicas.rules(), **overrides}
    separate = program.per_replica | program.sharded.keys()

    def divide(named: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        own = {name: x for name, x in named.items() if name in separate}
        return own, {name: x for name, x in named.items() if name not in separate}

    def one_replica(own: dict[str, Any], shared: dict[str, Any]) -> Any:
        outputs, state = _run_replica(program, {**own, **shared}, rules)
        return jax.tree.map(jnp.asarray, (outputs, *divide(state)))

    def one_device(own: dict[str, Any], shared: dict[str, Any]) -> Any:
        *results, shared = _fold(one_replica, replicas.folded, own, shared)
        # Replicas hold equal copies of shared state, so the first speaks for all.
        return *results, jax.tree.map(lambda x: x[0], shared)

    run: Callable[..., Any] = one_device
    if mesh.size > 1:
        split, whole = PartitionSpec(DEVICE_AXIS), PartitionSpec()
        run = jax.shard_map(
            one_device,
            mesh=mesh,
            in_specs=(split, whole),
            out_specs=(split, split, whole),
            check_vma=False,
        )
    outputs, own, shared = run(*divide(values))
    if jax.process_count() > 1:
        outputs, own = on_every_device((outputs, own), mesh)
    return Results(outputs, {**own, **shared})


def _fold(function: Callable[..., Any], count: int, own: Any, shared: Any) -> Any:
    if count > 1:
        return jax.vmap(function, (0, None), axis_name=FOLD_AXIS, axis_size=count)(own, shared)
    results = function(jax.tree.map(lambda x: x[0], own), shared)
    return jax.tree.map(lambda x: x[None], results)

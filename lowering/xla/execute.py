"""A prepared program as one JAX function of named values, over all its replicas."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from ipusim.ir.mesh import users_axes
from ipusim.ir.ports import Buffer
from ipusim.ir.program import Program
from ipusim.lowering.xla import boundary
from ipusim.lowering.xla.collectives import DEVICE_AXIS, FOLD_AXIS, Replicas
from ipusim.lowering.xla.devices import (
    axis_of_folded_replicas,
    on_every_device,
    replica_mesh,
    settled_devices,
)
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.numerics.faults import Fault
from ipusim.lowering.xla.rules import Rule

Values = dict[str, Any]


class Results(NamedTuple):
    """With several replicas, every output has a leading replica axis. A host buffer that the
    program stores to is an output, with an axis of slots. `state` holds the variables and remote
    buffers that the program writes, in the shapes in which they were given."""

    outputs: Values
    state: dict[str, Array]
    fault: Fault | None = None


def execute(
    program: Program, given: Mapping[str, Any], overrides: Mapping[str, Rule] | None = None
) -> Results:
    """Run `program` on the values of its inputs and buffers, by name. JAX can trace this.

    A value is reshaped to the tensor or buffer that takes it. A remote buffer that is given no
    value starts as zeros.
    """
    values = boundary.with_rows(program, given)
    run = _execute_on_mesh if program.mesh else _execute
    outputs, state, fault = run(program, values, overrides)
    return Results(
        boundary.without_rows(program, outputs, {}),
        boundary.without_rows(program, state, given),
        fault,
    )


def _execute_on_mesh(
    program: Program, given: Values, overrides: Mapping[str, Rule] | None
) -> Results:
    mesh = boundary.MeshValues(program)
    values = {name: mesh.dealt(name, x) for name, x in given.items()}
    # A mesh of the user's has its own devices. If they are not known, XLA places the replicas.
    folds = bool(users_axes(program.mesh)) and not settled_devices()
    outputs, state, fault = _execute(mesh.flat_program, values, overrides, folds)
    outputs = {name: mesh.output(name, x) for name, x in outputs.items()}
    state = {name: mesh.state(name, x).reshape(np.shape(given[name])) for name, x in state.items()}
    if not folds and not settled_devices():
        state = on_every_device(state, replica_mesh(program.replicas))
    return Results(outputs, state, fault)


def _execute(
    program: Program, given: Values, overrides: Mapping[str, Rule] | None, folds: bool = False
) -> Results:
    count = program.replicas
    sharded = {name: p.shard_of for name, p in program.ports.items() if p.shard_of is not None}
    values = dict(given)
    for name in sharded:
        flat = jnp.ravel(values[name])
        flat = jnp.pad(flat, (0, -flat.size % count), "edge") if flat.size % count else flat
        values[name] = flat.reshape(count, -1)
    if count == 1:
        outputs, state = _run_replica(program, values, Replicas(), overrides or {})
    else:
        outputs, state = _run_replicas(program, values, overrides or {}, folds)
    for name, shape in sharded.items():
        if name in state:
            shards = on_every_device(state[name], replica_mesh(count))
            state[name] = shards.ravel()[: math.prod(shape)]
    state = {name: jnp.reshape(x, np.shape(given[name])) for name, x in state.items()}
    if not program.faults:
        return Results(outputs, state)
    fault = Fault(outputs.pop(program.output_names[-1]), program.faults)
    return Results(outputs, state, fault)


def _run_replica(
    program: Program, values: Values, replicas: Replicas, overrides: Mapping[str, Rule]
) -> tuple[Values, Values]:
    def filled(buffer: Buffer) -> Array:
        shape = (buffer.slots, *buffer.shape)
        if buffer.name in values and (buffer.space == "remote" or buffer not in written):
            return jnp.reshape(values[buffer.name], shape)
        return jnp.zeros(shape, jax.dtypes.canonicalize_dtype(buffer.dtype))

    main = program.main
    written = {op.buffer: None for op in program.transfers() if op.is_store}
    buffers = {buffer: filled(buffer) for buffer in program.buffers()}
    evaluator = Evaluator({**replicas.rules(), **overrides}, buffers, True, replicas.separated)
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
    return outputs, state


def _run_replicas(
    program: Program, values: Values, overrides: Mapping[str, Rule], folds: bool
) -> tuple[Values, Values]:
    folds = folds or not jax.sharding.get_abstract_mesh().empty
    mesh = replica_mesh(jax.process_count() if folds else program.replicas)
    has_groups = len(settled_devices()) == mesh.size == program.replicas
    replicas = Replicas(mesh.size, program.replicas // mesh.size, has_groups)
    separate = {
        name for name, p in program.ports.items() if p.per_replica or p.shard_of is not None
    }

    def divide(named: Values) -> tuple[Values, Values]:
        own = {name: x for name, x in named.items() if name in separate}
        return own, {name: x for name, x in named.items() if name not in separate}

    def one_replica(own: Values, shared: Values) -> Any:
        outputs, state = _run_replica(program, {**own, **shared}, replicas, overrides)
        return jax.tree.map(jnp.asarray, (outputs, *divide(state)))

    def one_device(own: Values, shared: Values) -> Any:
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
    return outputs, {**own, **shared}


def _fold(function: Callable[..., Any], count: int, own: Any, shared: Any) -> Any:
    if count > 1:
        spread = axis_of_folded_replicas()
        folded = jax.vmap(function, (0, None), 0, FOLD_AXIS, count, spmd_axis_name=spread)
        return folded(own, shared)
    results = function(jax.tree.map(lambda x: x[0], own), shared)
    return jax.tree.map(lambda x: x[None], results)

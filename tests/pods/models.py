"""Small models with stages, and ways to look at what the passes made of them."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import optax

import ipusim
from tests.checks import assert_trees_close, normal
from tests.training.models import train, train_with_optax

WIDTH = 4
PARAMS = [
    {"w": normal(WIDTH, WIDTH, seed=n) / 2, "b": normal(WIDTH, seed=10 + n) / 4} for n in range(4)
]
BATCH = {"x": normal(96, WIDTH, seed=20), "y": normal(96, WIDTH, seed=21)}


def layer(weights, x):
    return jnp.tanh(x @ weights["w"] + weights["b"])


def within(stage):
    return contextlib.nullcontext() if stage is None else ipusim.stage(stage)


def predict(params, x, stages=(0, 1, 2, 3)):
    for weights, stage in zip(params, stages, strict=True):
        with within(stage):
            x = layer(weights, x)
    return x


def loss_in(*stages):
    """The loss of four layers in these stages. The loss itself is in none."""

    def loss(params, batch):
        return ((predict(params, batch["x"], stages) - batch["y"]) ** 2).mean()

    return loss


staged_loss, plain_loss = loss_in(0, 1, 2, 3), loss_in(None, None, None, None)


def tangled_loss(params, batch):
    """With a skip connection, a tied weight, an input read twice and a penalty on all weights."""
    with ipusim.stage(0):
        first = layer(params[0], batch["x"])
    with ipusim.stage(1):
        hidden = layer(params[1], first)
    with ipusim.stage(2):
        hidden = layer(params[3], layer(params[2], hidden)) + first
        out = hidden @ params[0]["w"].T + batch["x"]
    penalty = sum((weights["w"] ** 2).sum() for weights in params)
    return ((out - batch["y"]) ** 2).mean() + 0.01 * penalty


OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adam(0.01),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.5)),
    "guarded": optax.apply_if_finite(optax.sgd(0.1, momentum=0.9), 3),
}


def trainer(loss=staged_loss, optimizer="momentum", target="gc200", **options):
    chosen = ipusim.Options(verify_passes=True, when_out_of_memory="ignore", **options)
    return ipusim.Trainer(loss, OPTIMIZERS[optimizer], target=target, options=chosen)


@functools.cache
def _expected(loss, optimizer):
    return train_with_optax(OPTIMIZERS[optimizer], params=PARAMS, batch=BATCH, loss=loss)


def assert_trains_like_optax(loss=staged_loss, optimizer="momentum", **options):
    """Returns the prepared program."""
    subject = trainer(loss, optimizer, **options)
    assert_trees_close(train(subject, params=PARAMS, batch=BATCH), _expected(loss, optimizer), 2e-5)
    program = subject.inspect(PARAMS, BATCH).program
    assert_moves_are_explicit(program)
    return program


def prepared(loss=staged_loss, optimizer="momentum", **options):
    return trainer(loss, optimizer, **options).inspect(PARAMS, BATCH).program


def ops_of(program, *kinds):
    return [op for op in program.ops() if op.kind in kinds]


def assert_moves_are_explicit(program):
    """No op reads a tensor that an op of its graph left on another IPU or tile set."""
    for graph in program.graphs():
        places = {}
        for op in (op for op in graph.ops if not op.subgraphs):
            source = result = (op.settings.ipu or 0, op.settings.tile_set)
            if op.kind == "ipu_copy":
                source, result = ((op.attrs[k], source[1]) for k in ("source", "destination"))
            elif op.kind == "tile_copy":
                result = (source[0], op.attrs["destination"])
            for x in (x for x in op.inputs if not x.is_constant):
                assert places.setdefault(x, source) == source, f"{op} in {graph}"
            places.update(dict.fromkeys(op.outputs, result))


def wide_report(stages=(0, 0, 1, 1, 2, 2, 3, 3), micro_batch=64, width=1024, **options):
    """The report on training eight wide layers with Adam."""
    chosen = ipusim.Options(**options)
    samples = micro_batch * chosen.accumulation * chosen.device_iterations * chosen.replicas
    shaped = functools.partial(jax.ShapeDtypeStruct, dtype="float32")
    params = [{"w": shaped((width, width)), "b": shaped((width,))}] * 8
    batch = dict.fromkeys("xy", shaped((samples, width)))
    return ipusim.Trainer(loss_in(*stages), OPTIMIZERS["adam"], options=chosen).report(
        params, batch
    )

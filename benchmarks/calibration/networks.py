"""The networks of whole_programs.csv, each as a chain of pieces with their pipeline stages."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shaped

import ipusim
from benchmarks.calibration.rows import Configuration
from benchmarks.models import layers
from benchmarks.models.layers import Tree


class Inputs(NamedTuple):
    """What a piece may read beside its own weights and its operand."""

    batch: Tree
    table: Array | None  # of tokens, which both ends of a language model use
    key: Array | None

    def dropout(self, x: Array, rate: float, site: int) -> Array:
        if self.key is None or not rate:
            return x
        keep = jax.random.bernoulli(jax.random.fold_in(self.key, site), 1 - rate, x.shape)
        return jnp.where(keep, x / (1 - rate), 0)


class Piece(NamedTuple):
    weights: Tree
    apply: Callable[[Tree, Array, Inputs], Array]
    stage: int = 0
    is_recomputed: bool = False


@dataclass(frozen=True)
class Network:
    config: Configuration
    pieces: list[Piece]
    sample: dict[str, Shaped]  # the first entry is what the first piece takes
    table: Shaped | None = None

    def params(self) -> Tree:
        return {"pieces": [piece.weights for piece in self.pieces], "table": self.table}

    def batch(self, size: int) -> Tree:
        return {name: Shaped((size, *x.shape), x.dtype) for name, x in self.sample.items()}

    def __call__(self, params: Tree, batch: Tree, key: Array | None = None) -> Array:
        ipus = self.config.count("ipus_per_replica")
        proportions = self.config.each("amp", float) or [0.6]
        x = batch[next(iter(self.sample))]
        for number, (piece, own) in enumerate(zip(self.pieces, params["pieces"], strict=True)):
            share = proportions[piece.stage % ipus % len(proportions)]
            stage = ipusim.stage(piece.stage) if ipus > 1 else contextlib.nullcontext()
            apply = jax.checkpoint(piece.apply) if piece.is_recomputed else piece.apply
            with stage, ipusim.settings(available_memory_proportion=share):
                own_key = None if key is None else jax.random.fold_in(key, number)
                x = apply(own, x, Inputs(batch, params["table"], own_key))
        return x


def _chain(pieces: list[Piece], is_recomputed: bool) -> Piece:
    def apply(weights: Tree, x: Array, inputs: Inputs) -> Array:
        for piece, own in zip(pieces, weights, strict=True):
            x = piece.apply(own, x, inputs)
        return x

    return Piece([piece.weights for piece in pieces], apply, pieces[0].stage, is_recomputed)


def _integers(*shape: int) -> Shaped:
    return Shaped(shape, jnp.int32)


class _Transformer:
    def __init__(self, config: Configuration) -> None:
        self.config, self.dtype = config, config.dtype
        self.width, self.length = config.count("width"), config.count("seq")
        self.norm = layers.norm_params(self.width, self.dtype)
        self.dense = functools.partial(layers.dense_params, dtype=self.dtype)
        self.rate, self.recomputes = config.share("dropout"), config.get("recompute") == "layer"
        halves = config.each("half_layers_per_stage", int)
        whole = config.each("layers_per_stage", int) or [config.count("layers")]
        self.halves = halves or [2 * count for count in whole]
        self.last_stage = config.count("head_stage", len(self.halves) - 1)

    def network(
        self, first: Piece, last: Piece, sample: dict[str, Shaped], has_table: bool = True
    ) -> Network:
        table = Shaped((self.config.count("vocab"), self.width), self.dtype) if has_table else None
        ends = first._replace(is_recomputed=self.recomputes), last._replace(stage=self.last_stage)
        return Network(self.config, [ends[0], *self._layers(), ends[1]], sample, table)

    def positions(self) -> Shaped:
        return Shaped((self.config.count("positions", self.length), self.width), self.dtype)

    def logits(self, x: Array, inputs: Inputs) -> Array:
        parts = self.config.count("vocab_splits")
        with ipusim.settings(serialize_matmul=("output_channels", parts) if parts > 1 else None):
            return x @ inputs.table.T

    def _layers(self) -> list[Piece]:
        """A stage may end between the two halves of a layer."""
        stages = [stage for stage, count in enumerate(self.halves) for _ in range(count)]
        kinds = (self._attention(), self._feed_forward())
        runs = itertools.groupby(enumerate(stages), key=lambda half: (half[0] // 2, half[1]))
        return [
            _chain([kinds[n % 2]._replace(stage=stage) for n, stage in run], self.recomputes)
            for _, run in runs
        ]

    def _residual(self, weights: Tree, branch: Callable[..., Array], site: int) -> Piece:
        def apply(own: Tree, x: Array, inputs: Inputs) -> Array:
            normalise = functools.partial(layers.normalise, own["norm"])
            if self.config["model"] == "bert":
                return normalise(x + inputs.dropout(branch(own, x, inputs), self.rate, site))
            return x + inputs.dropout(branch(own, normalise(x), inputs), self.rate, site)

        return Piece(weights | {"norm": self.norm}, apply)

    def _feed_forward(self) -> Piece:
        def branch(own: Tree, x: Array, _: Inputs) -> Array:
            return layers.dense(own["down"], jax.nn.gelu(layers.dense(own["up"], x)))

        sizes = self.width, self.config.count("hidden")
        return self._residual(
            {"up": self.dense(*sizes), "down": self.dense(*sizes[::-1])}, branch, 0
        )

    def _attention(self) -> Piece:
        heads, products = self.config.count("heads"), 3 if self.config.flag("split_qkv") else 1

        def branch(own: Tree, x: Array, inputs: Inputs) -> Array:
            made = [layers.dense(each, x) for each in own["in"]]
            parts = made if products == 3 else jnp.split(made[0], 3, -1)
            q, k, v = (part.reshape(len(x), self.length, heads, -1) for part in parts)
            scores = jnp.einsum("bqhc,bkhc->bhqk", q, k) * q.shape[-1] ** -0.5
            if "mask" in inputs.batch:
                scores += (inputs.batch["mask"][:, None, None] - 1).astype(x.dtype) * 1000
            elif self.config["model"] == "gpt2":
                scores += (jnp.tri(self.length, dtype=x.dtype) - 1) * 1000
            kept = inputs.dropout(jax.nn.softmax(scores), self.config.share("attention_dropout"), 1)
            return layers.dense(own["out"], jnp.einsum("bhqk,bkhc->bqhc", kept, v).reshape(x.shape))

        first = [self.dense(self.width, 3 * self.width // products)] * products
        return self._residual({"in": first, "out": self.dense(self.width, self.width)}, branch, 2)


def _bert(config: Configuration) -> Network:
    """It predicts masked tokens and the next sentence or, with none masked, an answer's span."""
    t, masked = _Transformer(config), config.count("masked", 0)

    def embed(own: Tree, tokens: Array, inputs: Inputs) -> Array:
        x = inputs.table[tokens] + own["positions"][: t.length]
        x = layers.normalise(own["norm"], x + own["segments"][inputs.batch["segments"]])
        return inputs.dropout(x, t.rate, 0)

    def pretrain(own: Tree, x: Array, inputs: Inputs) -> Array:
        follows = layers.dense(own["two"], jnp.tanh(layers.dense(own["pool"], x[:, masked])))
        x = layers.normalise(own["norm"], jax.nn.gelu(layers.dense(own["mix"], x[:, :masked])))
        words = layers.cross_entropy(t.logits(x, inputs), inputs.batch["labels"])
        return words + layers.cross_entropy(follows, inputs.batch["follows"])

    def span(own: Tree, x: Array, inputs: Inputs) -> Array:
        ends = layers.dense(own, x).swapaxes(1, 2)
        return layers.cross_entropy(ends, inputs.batch["labels"]) if config.trains else ends

    sample = dict.fromkeys(("tokens", "segments", "mask"), _integers(t.length))
    sample |= {"labels": _integers(masked or 2)} if config.trains else {}
    last = Piece(t.dense(t.width, 2), span)
    if masked:
        square, sample["follows"] = t.dense(t.width, t.width), _integers()
        last = Piece({"two": last.weights, "pool": square, "mix": square, "norm": t.norm}, pretrain)
    weights = {
        "positions": t.positions(),
        "segments": Shaped((2, t.width), t.dtype),
        "norm": t.norm,
    }
    return t.network(Piece(weights, embed), last, sample)


def _gpt(config: Configuration) -> Network:
    t = _Transformer(config)
    chunks = t.length // config.count("loss_rows", t.length)

    def embed(positions: Array, tokens: Array, inputs: Inputs) -> Array:
        return inputs.dropout(inputs.table[tokens] + positions[: t.length], t.rate, 0)

    def loss(norm: Tree, x: Array, inputs: Inputs) -> Array:
        whole = t.logits(layers.normalise(norm, x), inputs), inputs.batch["labels"]
        return sum(map(layers.cross_entropy, *(jnp.split(x, chunks, 1) for x in whole))) / chunks

    sample = dict.fromkeys(("tokens", "labels"), _integers(t.length))
    return t.network(Piece(t.positions(), embed), Piece(t.norm, loss), sample)


def _classifier(
    config: Configuration, inputs: int, pool: Callable[..., Array], *own: Tree
) -> Piece:
    def classify(weights: Tree, x: Array, given: Inputs) -> Array:
        logits = layers.dense(weights[0], pool(x, *weights[1:]))
        return layers.cross_entropy(logits, given.batch["labels"]) if config.trains else logits

    return Piece(
        [layers.dense_params(inputs, config.count("classes"), config.dtype), *own], classify
    )


def _images(config: Configuration) -> dict[str, Shaped]:
    side, dtype = (
        config.count("image"),
        jnp.uint8 if config.get("input") == "uint8" else config.dtype,
    )
    labels = {"labels": _integers()} if config.trains else {}
    return {"images": Shaped((side, side, 3), dtype), **labels}


def _vision_transformer(config: Configuration) -> Network:
    t, patch = _Transformer(config), config.count("patch")
    across = config.count("image") // patch

    def embed(own: Tree, images: Array, inputs: Inputs) -> Array:
        grid = images.astype(t.dtype).reshape(len(images), across, patch, across, patch * 3)
        x = layers.dense(own["patches"], grid.swapaxes(2, 3).reshape(len(images), across**2, -1))
        summary = jnp.tile(own["summary"], (len(x), 1, 1))
        return inputs.dropout(jnp.concatenate([summary, x], 1) + own["positions"], t.rate, 0)

    weights = {"patches": t.dense(3 * patch**2, t.width), "positions": t.positions()}
    first = Piece(weights | {"summary": Shaped((t.width,), t.dtype)}, embed)
    last = _classifier(config, t.width, lambda x, norm: layers.normalise(norm, x)[:, 0], t.norm)
    return t.network(first, last, _images(config), has_table=False)


def _residual_network(config: Configuration) -> Network:
    dtype, groups = config.dtype, config.count("groups")

    def kernel(*shape: int) -> Tree:
        return {"kernel": Shaped(shape, dtype), **layers.norm_params(shape[-1], dtype)}

    def conv(own: Tree, x: Array, stride: int = 1, groups: int = 1) -> Array:
        axes, strides = ("NHWC", "HWIO", "NHWC"), (stride, stride)
        x = jax.lax.conv_general_dilated(
            x, own["kernel"], strides, "SAME", None, None, axes, groups
        )
        if config.trains:
            return layers.normalise(own, x, (0, 1, 2))
        return (x if config.get("norm") == "folded" else x * own["scale"]) + own["bias"]

    def stem(own: Tree, images: Array, _: Inputs) -> Array:
        x = jax.nn.relu(conv(own, images.astype(dtype), 2))
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def bottleneck(own: Tree, x: Array, _: Inputs, stride: int) -> Array:
        reduce, mix, expand, *shortcut = own
        y = conv(expand, jax.nn.relu(conv(mix, jax.nn.relu(conv(reduce, x)), stride, groups)))
        return jax.nn.relu(y + (conv(shortcut[0], x, stride) if shortcut else x))

    pieces, pending, channels = [], [Piece(kernel(7, 7, 3, 64), stem)], 64
    for level, count in enumerate(config.each("blocks", int)):
        narrow, wide = groups * config.count("group_width", 64) * 2**level, 256 * 2**level
        for number in range(count):
            shapes = [(1, channels, narrow), (3, narrow // groups, narrow), (1, narrow, wide)]
            shapes += [] if number else [(1, channels, wide)]
            apply = functools.partial(bottleneck, stride=2 if level and not number else 1)
            pending.append(Piece([kernel(taps, taps, *rest) for taps, *rest in shapes], apply))
            channels = wide
            if f"{level + 1}.{number + 1}" in config.each("recompute_after", str):
                pieces, pending = [*pieces, _chain(pending, is_recomputed=True)], []
    last = _classifier(config, channels, lambda x: x.mean((1, 2)))
    return Network(config, [*pieces, *pending, last], _images(config))


NETWORKS: dict[str, Callable[[Configuration], Network]] = {
    "bert": _bert,
    "gpt2": _gpt,
    "vit": _vision_transformer,
    "resnet": _residual_network,
    "resnext": _residual_network,
}

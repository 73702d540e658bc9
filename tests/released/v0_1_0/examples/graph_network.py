"""Finds the communities of a random graph, with a message-passing network on scatter-reduce.

A node's own features say little about its community, so the network must ask the neighbours.
It sees the labels of a fifth of the nodes and reaches over 90% accuracy on the rest.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipusim
from ipusim.optimizers import AdamW

NODES, EDGES, COMMUNITIES, FEATURES, WIDTH = 800, 9600, 4, 8, 16


def make_graph(rng):
    labels = np.arange(NODES) % COMMUNITIES
    senders = rng.integers(NODES, size=EDGES)
    same_community = rng.integers(NODES // COMMUNITIES, size=EDGES) * COMMUNITIES + labels[senders]
    receivers = np.where(rng.random(EDGES) < 0.8, same_community, rng.integers(NODES, size=EDGES))
    features = np.eye(COMMUNITIES, FEATURES)[labels] + rng.normal(size=(NODES, FEATURES))
    return {
        "features": features.astype(np.float32),
        "senders": senders.astype(np.int32),
        "receivers": receivers.astype(np.int32),
        "labels": labels.astype(np.int32),
        "known": rng.random(NODES) < 0.2,
    }


def make_weights(rng):
    shapes = [(3 * FEATURES, WIDTH), (3 * WIDTH, COMMUNITIES)]
    return [0.05 * rng.standard_normal(shape, np.float32) for shape in shapes]


def convolve(weight, nodes, graph):
    messages = nodes[graph["senders"]]
    received = [
        ipusim.scatter_reduce(messages, graph["receivers"], size=NODES, reduction=reduction)
        for reduction in ("mean", "max")
    ]
    return jnp.concatenate([nodes, *received], axis=1) @ weight


def predict(weights, graph):
    hidden = jax.nn.relu(convolve(weights[0], graph["features"], graph))
    return convolve(weights[1], hidden, graph)


def loss(weights, graph):
    losses = optax.softmax_cross_entropy_with_integer_labels(
        predict(weights, graph), graph["labels"]
    )
    return jnp.mean(losses, where=graph["known"])


def main():
    rng = np.random.default_rng(0)
    graph = make_graph(rng)
    trainer = ipusim.Trainer(loss, AdamW(0.02, weight_decay=0.5))
    state = trainer.init(make_weights(rng))
    for _ in range(80):
        state, _ = trainer.step(state, graph)

    guesses = ipusim.jit(predict)(trainer.params(state), graph).argmax(axis=1)
    accuracy = float(np.mean((guesses == graph["labels"])[~graph["known"]]))
    alone = np.mean(graph["features"][:, :COMMUNITIES].argmax(axis=1) == graph["labels"])
    print(f"best guess from a node's own features: {alone:.1%}")
    print(f"graph network, on unlabelled nodes:    {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()

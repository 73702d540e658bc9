"""Trains a convolutional classifier on scikit-learn's handwritten digits, to at least 97%.

The data is from the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipusim

STEPS, BATCH = 400, 64


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images, training):
        x = nn.Conv(16, (3, 3))(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        x = nn.Dropout(0.2, deterministic=not training)(nn.relu(nn.Dense(96)(x)))
        return nn.Dense(10)(x)


def loss_fn(params, batch, state, key):
    logits, state = Classifier().apply(
        {"params": params, **state}, batch["images"], True, rngs=key, mutable=["batch_stats"]
    )
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(), state


def main():
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    images, test_images, labels, test_labels = train_test_split(
        images, digits.target, random_state=0
    )

    optimizer = ipusim.optimizers.AdamW(optax.cosine_decay_schedule(5e-3, STEPS), weight_decay=1e-2)
    trainer = ipusim.Trainer(loss_fn, optimizer, options=ipusim.Options(accumulation=2))
    variables = jax.jit(Classifier().init, static_argnums=2)(jax.random.key(0), images[:1], False)
    state = trainer.init(variables.pop("params"), model_state=variables)
    for step, rows in enumerate(
        np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH))
    ):
        batch = {"images": images[rows], "labels": labels[rows]}
        state, loss = trainer.step(state, batch)
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss:.3f}")
    print(trainer.report(state, batch))

    predict = ipusim.jit(lambda variables, x: Classifier().apply(variables, x, False).argmax(1))
    guesses = predict({"params": trainer.params(state), **state.model_state}, test_images)
    accuracy = float((guesses == test_labels).mean())
    print(f"accuracy on {len(test_labels)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()

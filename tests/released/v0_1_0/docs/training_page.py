import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipusim


def loss_fn(params, batch):
    hidden = ipusim.name(jnp.tanh(batch["x"] @ params["w"]), "hidden")
    return ((hidden @ params["v"] - batch["y"]) ** 2).mean()


x = np.random.default_rng(0).standard_normal((32, 4), np.float32)
batch, params = {"x": x, "y": x[:, 0]}, {"w": jnp.eye(4), "v": jnp.zeros(4)}

trainer = ipusim.Trainer(loss_fn, optax.adam(0.1), options=ipusim.Options(accumulation=4))
state = trainer.init(params)
for _ in range(30):
    state, loss = trainer.step(state, batch)
assert loss < 0.2
print(trainer.report(params, batch))


def with_statistics(params, batch, state, key):
    kept = jax.random.bernoulli(key, 0.9, batch["x"].shape)
    loss = loss_fn(params, {**batch, "x": batch["x"] * kept})
    return loss, {"mean": 0.9 * state["mean"] + 0.1 * batch["x"].mean()}, kept.mean()


noisy = ipusim.Trainer(with_statistics, optax.sgd(0.1), has_aux=True, frozen=["w"])
_, (loss, share_kept) = noisy.step(noisy.init(params, {"mean": 0.0}), batch)


result = trainer.run(state, batch, {"hidden": "all", ipusim.gradient_of("w"): "sum"})
assert result.anchors["hidden"].shape == (4, 8, 4)
expected = jax.grad(loss_fn)(trainer.params(state), batch)["w"]
assert np.allclose(result.anchors[ipusim.gradient_of("w")], expected, atol=1e-5)


trainer.save(state, "run.safetensors")
resumed = trainer.restore("run.safetensors", params)  # params gives the tree; shapes are enough
assert trainer.step(resumed, batch)[1] == trainer.step(state, batch)[1]


print(trainer.verify(params, batch))

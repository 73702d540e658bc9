import jax.numpy as jnp
import numpy as np

import ipusim
from ipusim.optimizers import SGD, AdamW, AutomaticLossScaling, ClipNorm


def loss(params, x):
    return jnp.mean((x @ params["dense"]["kernel"] + params["dense"]["bias"] - 1) ** 2)


params = {"dense": {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}}
batch = np.ones((4, 3), np.float32)

optimizer = AdamW(1e-2, weight_decay=0.1, per_weight={"*/bias": {"weight_decay": 0.0}}, clip=1.0)
trainer = ipusim.Trainer(loss, optimizer)
state, value = trainer.step(trainer.init(params), batch)


SGD(0.1, clip=[ClipNorm(1.0, ["dense/kernel"]), ClipNorm(0.1, ["*/bias"])])


import dataclasses

state = trainer.replace_optimizer(state, dataclasses.replace(optimizer, learning_rate=1e-3))
assert state.optimizer_state.hyperparams["learning_rate"] == np.float32(1e-3)


SGD(0.1, loss_scaling=AutomaticLossScaling(1024, period=100))

"""Each optimizer against its equations, written out in float64 NumPy."""

import jax
import numpy as np
import optax
import pytest

from ipusim import optimizers

LR, WD, EPS = 0.05, 0.1, 1e-3


def sgd(mm=0.0, dm=0.0, nesterov=False):
    def step(w, g, s, t):
        d = g + WD * w
        s["v"] = mm * s.get("v", 0) + (1 - dm) * d
        return w - LR * (d + mm * s["v"] if nesterov else s["v"])

    return step


def adam(l2=False, bias=True, infinity=False, max_norm=None, b1=0.9, b2=0.999):
    def step(w, g, s, t):
        g = g + WD * w if l2 else g
        s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
        m = s["m"] / (1 - b1**t) if bias else s["m"]
        if infinity:
            s["v"] = np.maximum(b2 * s.get("v", 0), np.abs(g))
            x = m / (s["v"] + EPS)
        else:
            s["v"] = b2 * s.get("v", 0) + (1 - b2) * g**2
            x = m / (np.sqrt(s["v"] / (1 - b2**t) if bias else s["v"]) + EPS)
        x = x if l2 else x + WD * w
        q = 1
        if max_norm and np.linalg.norm(w) and np.linalg.norm(x):
            q = min(np.linalg.norm(w), max_norm) / np.linalg.norm(x)
        return w - LR * q * x

    return step


def adaptive(mode, l2=False, mm=0.0, tf=False, a=0.99):
    def step(w, g, s, t):
        g = g + WD * w if l2 else g
        v1 = s.get("v1", 1 if tf else 0)
        v1 = s["v1"] = v1 + g**2 if mode == "adagrad" else a * v1 + (1 - a) * g**2
        if mode == "centered":
            s["v2"] = a * s.get("v2", 0) + (1 - a) * g
            v1 = v1 - s["v2"] ** 2
        if mode == "adadelta":
            x = g * np.sqrt(s.get("v2", 0) + EPS) / np.sqrt(v1 + EPS)
            s["v2"] = a * s.get("v2", 0) + (1 - a) * x**2
        else:
            x = g / (np.sqrt(v1 + EPS) if tf else np.sqrt(v1) + EPS)
        decay = 0 if l2 else WD * w
        if tf and mm:
            s["v3"] = mm * s.get("v3", 0) + LR * x
            return w - (s["v3"] + decay)
        s["v3"] = mm * s.get("v3", 0) + x
        return w - LR * (s["v3"] + decay)

    return step


CASES = [
    ("SGD", {}, sgd()),
    ("SGD", {"dampening": 0.3}, sgd(dm=0.3)),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "velocity_scaling": 4}, sgd(0.8, 0.3)),
    (
        "SGD",
        {"momentum": 0.8, "dampening": 0.3, "velocity_scaling": 4, "combined": True},
        sgd(0.8, 0.3),
    ),
    ("SGD", {"momentum": 0.8, "nesterov": True, "velocity_scaling": 2}, sgd(0.8, nesterov=True)),
    ("SGD", {"momentum": 0.8, "nesterov": True, "combined": True}, sgd(0.8, nesterov=True)),
    ("Adam", {}, adam(l2=True)),
    ("AdamW", {}, adam()),
    ("AdamW", {"bias_correction": False, "beta2": 0.9}, adam(bias=False, b2=0.9)),
    ("AdaMax", {}, adam(infinity=True)),
    ("LAMB", {"max_weight_norm": 1.5}, adam(max_norm=1.5)),
    ("LAMB", {"max_weight_norm": 0, "bias_correction": False}, adam(bias=False)),
    ("AdaGrad", {}, adaptive("adagrad")),
    ("RMSProp", {"weight_decay_mode": "l2", "momentum": 0.5}, adaptive("rms", l2=True, mm=0.5)),
    ("RMSProp", {"centered": True, "alpha": 0.8}, adaptive("centered", a=0.8)),
    ("RMSProp", {"tf_variant": True}, adaptive("rms", tf=True)),
    ("RMSProp", {"tf_variant": True, "momentum": 0.5}, adaptive("rms", tf=True, mm=0.5)),
    ("AdaDelta", {"momentum": 0.5}, adaptive("adadelta", mm=0.5)),
]


@pytest.mark.parametrize(("name", "settings", "equations"), CASES)
def test_optimizer_follows_its_equations(name, settings, equations):
    extra = {} if name == "SGD" else {"eps": EPS}
    optimizer = getattr(optimizers, name)(LR, weight_decay=WD, **settings, **extra)
    rng = np.random.default_rng(0)
    expected = {"w": rng.normal(size=(3, 4)), "b": np.zeros(4)}
    params = {key: value.astype(np.float32) for key, value in expected.items()}
    memory = {key: {} for key in expected}
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for t in range(1, 7):
        grads = {key: rng.normal(size=w.shape).astype(np.float32) for key, w in params.items()}
        params, state = step(params, state, grads)
        for key in expected:
            expected[key] = equations(expected[key], grads[key].astype(float), memory[key], t)
            np.testing.assert_allclose(params[key], expected[key], rtol=1e-4, atol=1e-5)

"""The steps of optimizers.

Those that update their first operand do so in place, and return a new name for it. Nothing
broadcasts, dtypes may differ, and each factor is a float or a scalar Tensor.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim._graphcore.errors import BadValue, popart_exception
from ipusim._operators.graphcore.arithmetic import scaled
from ipusim._operators.values import widened
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, overwrite
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.ops._arithmetic import Scalar, shaped_like, weighted_sum

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """`X`"""
    return overwrite("CopyVarUpdate", lambda t, x: shaped_like(x, t).astype(t.dtype), t, X)


def accumulate_(t: Tensor, X: Tensor, f: Scalar | None = None) -> Tensor:
    """`t + f*X`"""
    return overwrite("Accumulate", weighted_sum, t, X, b=1 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Scalar = 1.0) -> Tensor:
    """`t + f*X**2`"""
    return overwrite(
        "Accumulate", lambda t, x, f: weighted_sum(t, widened(x) ** 2, 1, f), t, X, f=f
    )


def accumulate_mean_(t: Tensor, X: Tensor, step: Scalar) -> Tensor:
    """`(step*t + X) / (step + 1)`. The step is not advanced."""
    return overwrite("Accumulate", _running_mean, t, X, step=step)


def _running_mean(t: Array, x: Array, step: Any) -> Array:
    count = _float(step)
    return ((count * t + shaped_like(x, t)) / (count + 1)).astype(t.dtype)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Scalar) -> Tensor:
    """`f*t + (1 - f)*X`"""
    return overwrite("Accumulate", lambda t, x, f: _moving_average(t, _as_in(t, x), f), t, X, f=f)


def _moving_average(t: Array, x: Array, f: Any) -> Array:
    return weighted_sum(t, x, _as_in(t, f), _as_in(t, 1 - f))


def _as_in(moment: Array, x: Any) -> Any:
    """PopART works in a moment's own type, where the errors of its bias correction cancel."""
    return _float(jnp.asarray(x, np.float16)) if moment.dtype == np.float16 else x


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Scalar) -> Tensor:
    """`f*t + (1 - f)*X**2`"""
    return overwrite(
        "Accumulate", lambda t, x, f: _moving_average(t, widened(x) ** 2, f), t, X, f=f
    )


def accumulator_scale_(t: Tensor, f: Scalar) -> Tensor:
    """`f*t`. A constant 0 stores zeros, and so clears a NaN."""
    if not isinstance(f, Tensor) and f == 0:
        return accumulator_zero_(t)
    return overwrite("AccumulatorScale", lambda t, f: scaled(t, f).astype(t.dtype), t, f=f)


def accumulator_zero_(t: Tensor) -> Tensor:
    return overwrite("AccumulatorZero", jnp.zeros_like, t)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Scalar | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add `f*X` at `indices` along `axis`, as the gradient of a gather is added.

    `W`, the gathered table, is a hint for layouts, which ipusim plans by itself.
    """
    if W is not None:
        check_operands("SparseAccumulate", [t, W])
    factor = 1 if f is None else f
    return overwrite("SparseAccumulate", _added_at, t, X, indices, axis=axis, f=factor)


def _added_at(t: Array, x: Array, indices: Array, axis: int, f: Any) -> Array:
    axis = range(t.ndim)[axis]
    rows = scaled(x, f).reshape(*t.shape[:axis], indices.size, *t.shape[axis + 1 :])
    return t.at[(slice(None),) * axis + (indices.ravel(),)].add(rows.astype(t.dtype), mode="drop")


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor | None,
    r2: Tensor | None,
    learning_rate: Scalar | None = None,
    max_weight_norm: Scalar | None = None,
) -> Tensor:
    """`t - learning_rate * min(sqrt(r1), max_weight_norm) / sqrt(r2) * x`

    `r1` and `r2` are the squared norms of `t` and `x`. The ratio is 1 if any of its terms is 0.
    """
    if not isinstance(max_weight_norm, Tensor) and max_weight_norm == 0:
        raise popart_exception("A constant max_weight_norm of 0 turns LAMB off. Use scaled_add_.")
    rate = 1 if learning_rate is None else learning_rate
    limit = np.inf if max_weight_norm is None else max_weight_norm
    return overwrite("AdamVarUpdate", _lamb_step, t, x, r1=r1, r2=r2, rate=rate, limit=limit)


def _lamb_step(t: Array, x: Array, r1: Any, r2: Any, rate: Any, limit: Any) -> Array:
    if r1 is not None and r2 is not None:
        above, below = jnp.minimum(jnp.sqrt(_float(r1)), _float(limit)), jnp.sqrt(_float(r2))
        rate = rate * jnp.where((above == 0) | (below == 0), 1, above / below)
    return weighted_sum(t, x, 1, -rate)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Scalar | None = None,
    beta1: Scalar | None = None,
    beta2: Scalar | None = None,
    epsilon: Scalar = 1e-7,
) -> Tensor:
    """`m / (sqrt(v) + epsilon) + weight_decay*weight`, from the moments m and v.

    Given `time_step`, it first adds 1 to that in place, and corrects both moments' bias.
    """
    if time_step is not None and (beta1 is None or beta2 is None):
        raise BadValue("Bias correction with a time_step needs both beta1 and beta2.")
    operands = (acc_first_order, acc_second_order, weight, time_step)
    return _updater(*operands, weight_decay, beta1=beta1, beta2=beta2, epsilon=epsilon, root=True)


lamb_updater = adam_updater  # LAMB differs only in the norms that `adam_var_update` is given


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Scalar | None = None,
    beta1: Scalar = 0.9,
    epsilon: Scalar = 1e-7,
) -> Tensor:
    """`adam_updater` with the divisor `v + epsilon`."""
    if time_step is None:
        raise BadValue("adamax_updater needs a time_step.")
    operands = (acc_first_order, acc_second_order, weight, time_step)
    return _updater(*operands, weight_decay, beta1=beta1, beta2=None, epsilon=epsilon, root=False)


def _updater(
    m: Tensor, v: Tensor, weight: Tensor | None, step: Tensor | None, decay: Any, **rest: Any
) -> Tensor:
    decays = isinstance(decay, Tensor) or bool(decay)
    if decays and weight is None:
        raise BadValue("Weight decay needs the weight.")
    operands = [m, v]
    if step is not None:
        operands.append(step)
        rest |= {"writes": {1: 2}, "hidden_results": 1}
    if weight is not None and decays:
        operands.append(weight)
    return compute(
        "AdamUpdater", _direction, *operands, has_step=step is not None, decay=decay, **rest
    )


def _direction(
    first: Array,
    second: Array,
    *others: Array,
    has_step: bool,
    decay: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    root: bool,
) -> list[Array]:
    """`others` are the step, if there is one, and then the weight, if it decays."""
    m, v = _float(first), _float(shaped_like(second, first))
    if has_step:
        step, others = others[0] + 1, others[1:]
        time = _float(step).reshape(())
        m = _as_in(first, m / _as_in(first, 1 - _float(beta1) ** time))
        v = v if beta2 is None else v / _as_in(second, 1 - _float(beta2) ** time)
    direction = m / ((jnp.sqrt(v) if root else v) + epsilon)
    if others:
        direction = direction + scaled(shaped_like(others[0], first), decay)
    direction = direction.astype(others[0].dtype if others else first.dtype)
    return [direction, step] if has_step else [direction]


def _float(x: Any) -> Array:
    return jnp.asarray(x, np.float32)

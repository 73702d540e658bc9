"""`ipusim.plan`: a search for the options that fit and run fastest.

`space` lists the candidates, `estimate` guesses at all of them from one report, and `search`
makes real reports of the most promising. Only those are returned.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ipusim._core.batches import samples_in
from ipusim._core.limits import check_ipus
from ipusim._core.options import Options, own_fields, resolve
from ipusim._core.prepared import Prepared
from ipusim._frontends.jax.jit import jit
from ipusim._frontends.jax.trainer import Trainer
from ipusim._plan.results import NoPlanError, Plan, Plans
from ipusim._plan.search import Progress, Search
from ipusim._plan.space import Problem
from ipusim.ir.errors import Error, suggest
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target

__all__ = ["NoPlanError", "Plan", "Plans", "plan", "plan_inference", "plan_prepared"]
_GOALS = ("throughput", "latency")


def plan(
    loss_fn: Any,
    optimizer: Any,
    params: Any,
    batch: Any,
    *,
    target: str | Target = "gc200",
    ipus: int | None = None,
    options: Options | Mapping[str, Any] | None = None,
    trials: int | None = None,
    progress: Progress = True,
    model_state: Any = None,
    **trainer_arguments: Any,
) -> Plans:
    """Ways to train on `batch`, the global batch, fastest first. Shapes are enough.

    Each plan has `.options` for `Trainer` and their `.report`. `ipus` is the most that may be used:
    by default all of a pod, or one chip. Whatever `options` sets is kept. `trials` is about how
    many reports to make; by default fewer, the larger the model. `progress` is a switch, or a
    function that takes each line. Raises `NoPlanError`, naming what blocks, if nothing fits.
    """
    machine = targets.target(target)
    samples = samples_in(map(np.shape, jax.tree.leaves(batch)))

    trainer = Trainer(loss_fn, optimizer, target=machine, **trainer_arguments)

    def prepare(chosen: Options, target: Target = machine) -> Prepared:
        return trainer._under(chosen, target).inspect(params, batch, model_state)

    return search_with(prepare, machine, ipus, samples, "training", options, trials, progress)


def plan_inference(
    fun: Callable[..., Any],
    *args: Any,
    target: str | Target = "gc200",
    ipus: int | None = None,
    goal: str = "throughput",
    options: Options | Mapping[str, Any] | None = None,
    trials: int | None = None,
    progress: Progress = True,
    **jit_arguments: Any,
) -> Plans:
    """Ways to run `fun(*args)`, the best first. Shapes are enough.

    Each plan has `.options` for `ipusim.jit`, which also takes `batch_argnums`, `resident_argnums`
    and whatever else is given here. "latency" seeks the shortest call. So does "throughput", but
    where the batch is too small for more replicas, it counts the copies that idle IPUs could run.
    """
    machine = targets.target(target)

    def prepare(chosen: Options, target: Target = machine) -> Prepared:
        return jit(fun, target=target, options=chosen, **jit_arguments).inspect(*args)

    settings = {"ipus": ipus, "goal": goal, "options": options, "trials": trials}
    return plan_prepared(prepare, target=machine, progress=progress, **settings)  # type: ignore[arg-type]


def plan_prepared(
    prepare: Callable[..., Prepared],
    *,
    target: Target,
    goal: str = "throughput",
    ipus: int | None = None,
    options: Options | Mapping[str, Any] | None = None,
    trials: int | None = None,
    progress: Progress = True,
) -> Plans:
    """`plan` for a call that does not train, such as an ONNX model's."""
    check_goal(goal)
    samples = prepare(Options()).source.samples
    return search_with(prepare, target, ipus, samples, goal, options, trials, progress)


def check_goal(goal: str) -> None:
    if goal not in _GOALS:
        raise Error(f"Unknown goal {goal!r}. {suggest(goal, _GOALS)}")


def search_with(
    prepare: Callable[..., Prepared],
    target: Target,
    ipus: int | None,
    samples: int | None,
    goal: str,
    options: Options | Mapping[str, Any] | None,
    trials: int | None,
    progress: Progress,
) -> Plans:
    for name, count in (("ipus", ipus), ("trials", trials)):
        is_count = isinstance(count, int | np.integer) and not isinstance(count, bool)
        if count is not None and not (is_count and count >= 1):
            raise Error(f"`{name}` must be a whole number of 1 or more, not {count!r}.")
    if ipus and target.ipus and ipus > target.ipus:
        raise Error(f"{target.name} has {target.ipus} IPUs, so a plan cannot use {ipus}.")
    check_ipus(ipus or 1)
    base = resolve(options)
    kept = {name: getattr(base, name) for name in own_fields(options)}
    most = int(ipus or target.ipus or base.replicas * base.tensor_parallel * base.ipus_per_replica)
    batch = max(1, (samples or 1) // base.device_iterations)
    return Search(Problem(target, most, batch, goal, base, kept), prepare, progress).run(trials)

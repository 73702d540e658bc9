"""Reports and plans for any `torch.nn.Module`. It may be on the meta device, with no weights."""

from collections.abc import Mapping
from typing import Any

from ipusim import _plan, poptorch
from ipusim._core.batches import samples_in
from ipusim._core.options import Options, resolve
from ipusim._core.prepared import Prepared
from ipusim._plan.search import Progress
from ipusim._report import Report
from ipusim.ir.errors import Error
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.poptorch._arguments import tensors_in

__all__ = ["plan", "report"]


def report(
    model: Any,
    /,
    *args: Any,
    optimizer: Any = None,
    target: str | Target = "gc200",
    options: Options | Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Of `model(*args, **kwargs)` or, with an `optimizer`, of a training step on the loss in it."""
    return _prepared(
        model, args, kwargs, optimizer, targets.target(target), resolve(options)
    ).report


def plan(
    model: Any,
    /,
    *args: Any,
    optimizer: Any = None,
    target: str | Target = "gc200",
    ipus: int | None = None,
    goal: str | None = None,
    options: Options | Mapping[str, Any] | None = None,
    trials: int | None = None,
    progress: Progress = True,
    **kwargs: Any,
) -> _plan.Plans:
    """As `ipusim.plan` with an `optimizer`, and as `ipusim.plan_inference` without.

    `poptorch.trainingModel` and `inferenceModel` take a plan's `.options`. `goal` is for
    inference alone.
    """
    machine = targets.target(target)

    def prepare(chosen: Options, target: Target = machine) -> Prepared:
        return _prepared(model, args, kwargs, optimizer, target, chosen)

    if goal is None:
        goal = "throughput" if optimizer is None else "training"
    elif optimizer is None:
        _plan.check_goal(goal)
    else:
        raise Error("`goal` is for inference. With an optimizer, the shortest step is sought.")
    samples = samples_in(x.shape for x in tensors_in((args, kwargs)))
    return _plan.search_with(prepare, machine, ipus, samples, goal, options, trials, progress)


def _prepared(
    model: Any, args: Any, kwargs: Any, optimizer: Any, target: Target, options: Options
) -> Prepared:
    return poptorch.PoplarExecutor(model, options, optimizer, target, None).inspect(*args, **kwargs)

"""Reads and checks the stages and IPUs that a user gave to ops."""

from collections.abc import Collection, Sequence

from ipusim.ir.editing import rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.exchange import IpuCopy
from ipusim.ir.ops.lookups import Gather
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement.places import Place, after_the_loss, move, ops_inside
from ipusim.ir.views import is_view

_MOST_SHOWN = 5


def is_marked(op: Op) -> bool:
    return op.settings.ipu is not None or op.settings.stage is not None


def require_ipus(ops: Sequence[Op], ipus: int) -> None:
    for op in ops:
        ends = (op.source, op.destination) if isinstance(op, IpuCopy) else ()
        for ipu in (op.settings.ipu, *ends):
            if ipu is not None and not 0 <= ipu < ipus:
                advice = f"Set ipus_per_replica={ipu + 1}." if ipu > 0 else "IPUs count from 0."
                raise GraphError(f"{op} is placed on IPU {ipu}, but a replica has {ipus}. {advice}")


def require_every_stage(ops: Sequence[Op]) -> None:
    first = {op.settings.stage: op for op in reversed(ops) if op.settings.stage is not None}
    for expected, stage in enumerate(sorted(first)):
        if stage != expected:
            raise GraphError(
                f"Stage {expected} is missing: {first[stage]} is in stage {stage}, but nothing "
                f"that the results need is in stage {expected}. Number stages from 0, with no gaps."
            )


def give_stages_ipus(ops: Sequence[Op], ipus: int, pipeline: bool) -> None:
    """Stage n runs on IPU `n % ipus`, unless its ops name another."""
    named: dict[int, Op] = {}
    for op in ops:
        stage, ipu = op.settings.stage, op.settings.ipu
        if stage is None or ipu is None:
            continue
        other = named.setdefault(stage, op)
        if pipeline and other.settings.ipu != ipu:
            raise GraphError(
                f"Stage {stage} is on two IPUs: {other} is on IPU {other.settings.ipu}, and {op} "
                f"on IPU {ipu}. Put them on one IPU, or in different stages."
            )
    for op in ops:
        if (stage := op.settings.stage) is not None and op.settings.ipu is None:
            ipu = named[stage].settings.ipu if stage in named else None
            move(op, Place(stage, stage % ipus if ipu is None else ipu))


def drop_copies(graph: Graph) -> None:
    """A pipeline times its own copies. The results stay, since their gradients may be wanted."""
    copies = {op for op in graph.ops if isinstance(op, IpuCopy)}
    for op in copies:
        move(op, None)
    rewrite(graph, lambda e, op: [e.op("identity", x) for x in op.inputs] if op in copies else None)


def infer_stages(graph: Graph, ipus: int) -> None:
    """Make stages of ops that have only IPUs. Data that returns to an IPU starts another."""
    late = after_the_loss(graph)
    turns: dict[Op, int] = {}  # the IPU, plus `ipus` for each time that the data has gone round
    reached: dict[Tensor, int] = {}
    for op in (op for op in graph.ops if op not in late):
        turn = max((reached.get(x, 0) for x in op.inputs), default=0)
        if op.settings.ipu is not None:
            turn = turns[op] = turn + (op.settings.ipu - turn) % ipus
        reached.update(dict.fromkeys(op.outputs, turn))
    stages = {turn: stage for stage, turn in enumerate(sorted(set(turns.values())))}
    for op, turn in turns.items():
        for each in (op, *ops_inside(op)):
            if each.settings.ipu == turn % ipus:
                move(each, Place(stages[turn], turn % ipus))


def give_ipus_stages(program: Program) -> None:
    """An op with only an IPU joins that IPU's stage."""
    stages: dict[int | None, set[int]] = {}
    for op in program.ops():
        if op.settings.stage is not None:
            stages.setdefault(op.settings.ipu, set()).add(op.settings.stage)
    late = after_the_loss(program.main)
    for op in program.main.ops:
        ipu = op.settings.ipu
        if ipu is not None and op.settings.stage is None:
            choices = stages.get(ipu, set())
            if not choices or (len(choices) > 1 and op not in late):
                raise GraphError(
                    f"Only some ops have a stage: {op} has none, and its IPU {ipu} runs "
                    f"{len(choices)} stages. Give it one, or give no op a stage."
                )
            move(op, Place(max(choices), ipu))


def require_rising_stages(graph: Graph) -> None:
    late = after_the_loss(graph)
    sources: dict[Tensor, Op] = {}  # of the marked ops that a tensor comes from, the latest
    for op in (op for op in graph.ops if op not in late):
        source = max((sources[x] for x in op.inputs if x in sources), key=_stage, default=None)
        if op.settings.stage is not None:
            if source and _stage(source) > _stage(op):
                raise GraphError(
                    f"{op} is in stage {_stage(op)}, but needs the result of {source} in stage "
                    f"{_stage(source)}. In a pipeline, data only moves on to later stages. To "
                    "return to an IPU, use a later stage: n runs on IPU n % ipus_per_replica."
                )
            source = op
        if source:
            sources.update(dict.fromkeys(op.outputs, source))


def _stage(op: Op) -> int:
    return op.settings.stage or 0


def refuse_omissions(program: Program) -> None:
    """Layers need a place from the user. Losses, optimizers and glue can follow them."""
    main = program.main
    known = [x for x in main.inputs if program.port(x).category == "weights" and x.size > 1]
    omitted = _omissions(main, known, known or main.inputs)
    if omitted:
        lines = list(dict.fromkeys(map(str, omitted)))
        more = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
        raise GraphError(
            "Only some ops are placed. These have no stage or IPU:\n  "
            + "\n  ".join(lines[:_MOST_SHOWN] + more)
            + "\nPut them inside `with ipusim.stage(n):`, or remove every stage to have the model "
            "placed automatically."
        )


def _omissions(graph: Graph, known: Collection[Tensor], likely: Collection[Tensor]) -> list[Op]:
    """`known` are weights for certain, and `likely` are taken for weights in a product."""
    late = after_the_loss(graph)
    forward = [op for op in graph.ops if op not in late]
    needed: set[Tensor] = set()  # by marked ops
    for op in reversed(forward):
        if is_marked(op) or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)

    known, likely = set(known), set(likely)
    activations: set[Tensor] = set()
    found: list[Op] = []
    for op in forward:
        if is_view(op) or isinstance(op, Cast):
            for weights in (known, likely):
                weights.update(op.outputs if op.inputs[0] in weights else ())
        inner = ops_inside(op)
        has_marks = is_marked(op) or any(map(is_marked, inner))
        reads_activations = not activations.isdisjoint(op.inputs)
        if has_marks or reads_activations:
            activations.update(y for y in op.outputs if y not in likely)
        if is_marked(op):
            continue
        if has_marks:
            found += (each for g in op.subgraphs for each in _omissions(g, (), g.inputs))
        elif any(each.has(Trait.PRODUCT) for each in (op, *inner)):
            has_weight = any(x in likely or (x.is_constant and x.rank > 1) for x in op.inputs)
            if has_weight or not needed.isdisjoint(op.outputs):
                found.append(op)
        elif not known.isdisjoint(op.inputs) and (isinstance(op, Gather) or reads_activations):
            found.append(op)
    return found

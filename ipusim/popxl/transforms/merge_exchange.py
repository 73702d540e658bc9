"""Transfers that share one exchange."""

import contextlib
from collections.abc import Iterator

from ipusim._graphcore.errors import BadState
from ipusim.popxl._nodes import Node, Transfer
from ipusim.popxl.context import get_current_graph, in_sequence, io_tiles

__all__ = ["io_tile_exchange", "merge_exchange"]


@contextlib.contextmanager
def merge_exchange() -> Iterator[None]:
    """Fuse the host and remote transfers made inside, as far as they do not wait on each other."""
    graph = get_current_graph()
    start = len(graph._nodes)
    yield
    labels: dict[int, int] = {}
    rounds: dict[object, int] = {}  # how many exchanges a node or a tensor has to wait for
    for node in graph._nodes[start:]:
        waits = max((rounds.get(x, 0) for x in (*node.inputs, *node.after)), default=0)
        if isinstance(node, Transfer):
            node.merged = labels.setdefault(waits, next(graph.ir._exchanges))
            waits += 1
        rounds.update(dict.fromkeys((node, *node.outputs), waits))


@contextlib.contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """`merge_exchange` on the IO tiles, with no order among the transfers.

    Only one exchange can overlap with compute, so `verify_overlap` refuses anything more.
    """
    graph = get_current_graph()
    start = len(graph._nodes)
    with io_tiles(), in_sequence(False), merge_exchange():
        yield
    steps: dict[object, Node] = {
        node.merged if isinstance(node, Transfer) else node: node
        for node in graph._nodes[start:]
        if node.type != "Init"
    }
    if verify_overlap and len(steps) > 1:
        raise BadState(
            "More than one op remains in io_tile_exchange, so it cannot overlap with compute: "
            f"{list(steps.values())}. Keep to transfers that do not depend on each other."
        )

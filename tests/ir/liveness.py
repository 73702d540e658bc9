from ipusim.ir.scheduler import _Memory


def peak_live_bytes(graph):
    """The most bytes of activations that are live at once, in the graph's present order."""
    return _Memory(graph).peak(graph.ops)

import runpy
from pathlib import Path


def test_the_graph_network_reaches_its_stated_accuracy():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "graph_network.py")
    assert example["main"]() > 0.9

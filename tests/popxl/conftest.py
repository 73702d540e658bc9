import pytest

from ipusim import popxl


@pytest.fixture
def main():
    """A main graph, open for the length of the test."""
    with popxl.Ir().main_graph as graph:
        yield graph

import os

import pytest

# Four devices, so that replicas run both on devices of their own and folded.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Tests compile far more than they compute.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def nnx():
    """Flax NNX reads JAX's private names, and so at times does not import on the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)

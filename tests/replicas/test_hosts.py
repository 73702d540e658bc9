"""Two processes on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import ipusim
from ipusim.lowering.xla import compat
from tests.training.models import train_with_optax

HOST = """
import os, sys, time
import numpy as np
import ipusim

address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
ipusim.hosts.use_cpu_devices(2)
ipusim.hosts.join(address, 2, index, timeout=8)
import jax, optax, pytest
from tests.training.models import BATCH, PARAMS, trainer

assert ipusim.hosts.replica_offset(8) == 4 * index
both = trainer(optax.adam(0.1), replicas=8, shard_optimizer_state=True)
state = both.init(PARAMS)
for _ in range(3):
    state, loss = both.step(state, BATCH)
np.savez(f"{folder}/{index}.npz", out=state.params["out"], loss=loss)

from ipusim._frontends.jax import checkpoint
write = checkpoint.save
checkpoint.save = lambda *arguments: (time.sleep(0.7), write(*arguments))
if index == 0:
    both.save(state, f"{folder}/alone.safetensors")
else:
    ipusim.jit(lambda x: x + 1, options={"execution": "tiled"})(1.0)  # a run of one host alone
both.save(state, f"{folder}/state.safetensors")
assert both.restore(f"{folder}/state.safetensors", PARAMS).step == 3
with pytest.raises(ipusim.Error, match="Cannot write"):
    both.save(state, f"{folder}/absent/state.safetensors")
if index == 1:
    with pytest.warns(ipusim.IpusimWarning, match="Host 0 did not save"):
        both.save(state, f"{folder}/never.safetensors")
with jax.enable_x64():
    wide = ipusim.jit(lambda x: x + 1, options={"replicas": 4})(np.full(4, 2**-40))
    assert wide.tolist() == [1 + 2**-40] * 4
if index == 1:
    os._exit(0)
try:
    both.step(state, BATCH)
except ipusim.Error as error:
    print(error, flush=True)
os._exit(0)
"""


def test_two_hosts_train_as_one_and_notice_a_death(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # gRPC would send even loopback traffic through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(index), tmp_path],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        printed = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    params, losses = train_with_optax(optax.adam(0.1))
    for index in range(2):
        saved = np.load(tmp_path / f"{index}.npz")
        np.testing.assert_allclose(saved["out"], params["out"], atol=1e-5)
        np.testing.assert_allclose(saved["loss"], losses[-1], atol=1e-5)
    assert [host.returncode for host in hosts] == [0, 0]
    assert "lost touch with another host" in printed[0]


def test_another_thread_gets_the_callers_settings():
    def settings():
        return jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision

    with jax.enable_x64(), jax.default_matmul_precision("bfloat16"), ThreadPoolExecutor() as pool:
        assert pool.submit(compat.with_present_settings(settings)).result() == (True, "bfloat16")


def test_devices_cannot_change_once_jax_has_started():
    ipusim.jit(lambda: 1)()
    with pytest.raises(ipusim.Error, match="already started"):
        ipusim.hosts.use_cpu_devices(3)

"""Two processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import ipusim
from tests.training.models import train_with_optax

HOST = """
import os, sys
import numpy as np
import ipusim

address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
ipusim.hosts.use_cpu_devices(2)
ipusim.hosts.join(address, 2, index, timeout=8)
import optax
from tests.training.models import BATCH, PARAMS, trainer

assert ipusim.hosts.replica_offset(8) == 4 * index
both = trainer(optax.adam(0.1), replicas=8, shard_optimizer_state=True)
state = both.init(PARAMS)
for _ in range(3):
    state, loss = both.step(state, BATCH)
np.savez(f"{folder}/{index}.npz", out=state.params["out"], loss=loss)
both.save(state, f"{folder}/state.safetensors")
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
    assert (tmp_path / "state.safetensors").exists()
    assert "lost touch with another host" in printed[0]


def test_devices_cannot_change_once_jax_has_started():
    ipusim.jit(lambda: 1)()
    with pytest.raises(ipusim.Error, match="already started"):
        ipusim.hosts.use_cpu_devices(3)

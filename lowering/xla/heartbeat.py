"""Notices that another host has died.

A collective may wait for a dead host for ever, and JAX's own answer is to abort the process. So
each host counts up in the coordinator's store, and a run that waits too long looks there.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import jax

from ipusim.ir.errors import Error
from ipusim.lowering.xla import compat

_FOLDER = "ipusim/beats/"
_INTERVAL = 0.5
_patience: float | None = None  # seconds of silence after which a host counts as dead


def start(index: int, patience: float) -> None:
    global _patience
    _patience = patience
    store = compat.coordinator_store()

    def beat() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator has shut down
            for count in itertools.count():
                store.key_value_set(f"{_FOLDER}{index}", str(count), allow_overwrite=True)
                time.sleep(_INTERVAL)

    threading.Thread(target=beat, daemon=True).start()


def watched(work: Callable[[], Any]) -> Any:
    """`work()`, unless a host falls silent first."""
    if _patience is None:
        return work()
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    heard: dict[str, tuple[str, float]] = {}
    while not wait([outcome], _INTERVAL).done:
        for key, count in compat.coordinator_store().key_value_dir_get(_FOLDER):
            if key not in heard or heard[key][0] != count:
                heard[key] = count, time.monotonic()
            elif time.monotonic() - heard[key][1] > _patience:
                raise _lost(f"host {key.rsplit('/', 1)[-1]} has been silent for {_patience:g} s")
    if "gloo" in str(outcome.exception()).lower():
        raise _lost(str(outcome.exception()))
    return outcome.result()


def _lost(evidence: str) -> Error:
    return Error(
        f"Host {jax.process_index()} lost touch with another host: {evidence}. "
        "Start all hosts again from the last checkpoint."
    )

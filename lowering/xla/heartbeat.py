"""Waiting for other hosts, and noticing that one has died.

A collective may wait for a dead host for ever, and JAX's own answer is to abort the process. So
each host counts up in the coordinator's store, and a run that waits too long looks there.
"""

import contextlib
import itertools
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import quote, unquote

import jax

from ipusim.ir.errors import Error, IpusimWarning
from ipusim.lowering.xla import compat

_FOLDER = "ipusim/beats/"
_TASKS = "ipusim/tasks/"
_DONE = "done"
_INTERVAL = 0.5
DEFAULT_PATIENCE = 30
_patience: float | None = None  # seconds of silence after which a host counts as dead
_runs = 0  # those that all hosts share, and any in progress. They tell which host is ahead
_tasks: Counter[str] = Counter()  # how often each has been asked for since the last run


def start(index: int, patience: float) -> None:
    global _patience
    _patience = patience
    store = compat.coordinator_store()

    def beat() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator has shut down
            for count in itertools.count():
                store.key_value_set(f"{_FOLDER}{index}", f"{count} {_runs}", allow_overwrite=True)
                time.sleep(_INTERVAL)

    threading.Thread(target=beat, daemon=True).start()


def watched(work: Callable[[], Any]) -> Any:
    """`work()`, unless a host falls silent first."""
    global _runs
    _runs += 1
    is_shared = False
    try:
        results = work() if _patience is None else _in_thread(work)
        arrays = (x for x in jax.tree.leaves(results) if isinstance(x, jax.Array))
        is_shared = not all(x.is_fully_addressable for x in arrays)
        return results
    finally:
        if is_shared:
            _tasks.clear()
        else:
            _runs -= 1


def _in_thread(work: Callable[[], Any]) -> Any:
    work = compat.with_present_settings(work)
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    beats = _beats()
    while not wait([outcome], _INTERVAL).done:
        next(beats)
    if "gloo" in str(outcome.exception()).lower():
        raise _lost(str(outcome.exception()))
    return outcome.result()


def on_first_host(task: str, work: Callable[[], None]) -> None:
    """Host 0 does `work`, and the others return once it has, or raise if it could not.

    Host 0 waits for nobody, so it may also call this alone.
    """
    if jax.process_count() == 1:
        return work()
    _tasks[task] += 1
    runs = _runs
    key = f"{_TASKS}{runs}/{quote(os.fsencode(task))}.{_tasks[task]}"
    if jax.process_index() == 0:
        outcome = _DONE
        try:
            work()
        except BaseException as error:
            outcome = quote(os.fsencode(str(error) or repr(error)))
            raise
        finally:
            compat.coordinator_store().key_value_set(key, outcome, allow_overwrite=True)
    elif (heard := _outcome(key, runs)) is None:
        message = f"Host 0 did not {task} at this point. Make the same calls on every host."
        warnings.warn(message, IpusimWarning, stacklevel=3)
    elif heard != _DONE:
        raise Error(f"Host 0 could not {task}. {unquote(heard)}")


def _outcome(key: str, runs: int) -> str | None:
    """What host 0 says of a task. None if it has begun a run, or has long done others instead."""
    store, beats, since = compat.coordinator_store(), _beats(), time.monotonic()
    while True:
        is_ahead = int(next(beats).get("0", "0 0").split()[1]) > runs
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # not there yet
            return store.blocking_key_value_get(key, int(1000 * _INTERVAL))
        if len(store.key_value_dir_get(f"{_TASKS}{runs}/")) < _tasks.total():
            since = time.monotonic()
        if is_ahead or time.monotonic() - since > (_patience or DEFAULT_PATIENCE):
            return None


def _beats() -> Iterator[dict[str, str]]:
    """The latest beat of each host, as often as asked. Raises once one has been silent too long."""
    beats: dict[str, str] = {}
    changed: dict[str, float] = {}
    while True:
        try:
            entries = compat.coordinator_store().key_value_dir_get(_FOLDER)
        except jax.errors.JaxRuntimeError as error:
            raise _lost("host 0 does not answer") from error
        for key, beat in entries:
            host = key.rsplit("/", 1)[-1]
            if beats.get(host) != beat:
                beats[host], changed[host] = beat, time.monotonic()
            elif _patience is not None and time.monotonic() - changed[host] > _patience:
                raise _lost(f"host {host} has been silent for {_patience:g} s")
        yield beats


def _lost(evidence: str) -> Error:
    return Error(
        f"Host {jax.process_index()} lost touch with another host: {evidence}. "
        "Start all hosts again from the last checkpoint."
    )

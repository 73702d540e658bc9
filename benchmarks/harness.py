"""Times work beside a peer, in one process and in alternating rounds, and prints the ratio."""

import random
import resource
import statistics
import sys
import time
import tracemalloc

import jax

ROUND_SECONDS = 0.1  # quick work is repeated until a round lasts about this long


def seconds(work):
    """The wall time of one call, with its results ready."""
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def medians(*contenders, rounds=9):
    """The median seconds a call of each function, after a warm-up."""
    for work in contenders * 2:
        seconds(work)
    repeats = max(1, round(ROUND_SECONDS / max(map(seconds, contenders))))
    times = [[] for _ in contenders]
    order, shuffler = list(range(len(contenders))), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for which in order:
            # ONNX Runtime keeps a core busy for 50 ms after its work, which would slow the next.
            time.sleep(0.1)
            times[which].append(sum(seconds(contenders[which]) for _ in range(repeats)) / repeats)
    return [statistics.median(each) for each in times]


def compare(name, ours, peer_name, peer, limit, rounds=9):
    """Print the time of `ours()` over that of `peer()`, against the goal `limit`."""
    own, other = medians(ours, peer, rounds=rounds)
    detail = f"{own * 1e3:.4g} ms; {peer_name} {other * 1e3:.4g} ms"
    return show(name, own / other, limit, "x", detail)


def show_growth_of_memory(name, large, small, limit):
    """Print the peak of Python's allocations during `large()` over that during `small()`."""
    peaks = []
    for work in (large, small):
        tracemalloc.start()
        work()
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    show(name, peaks[0] / peaks[1], limit, "x", f"{peaks[0]:.0f} MB; {peaks[1]:.0f} MB")


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def show(name, value, limit, unit="", detail=""):
    """Print any figure that should be at most `limit`."""
    verdict = "ok" if value <= limit else "MISS"
    print(
        f"{name:<62}{value:7.2f}{unit:<2} goal {limit:>5g}{unit:<2} {verdict:<5}{detail}",
        flush=True,
    )
    return value

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim
from ipusim._plan.results import Plan

X = Shaped((4096, 4096), "float32")


def filling(share):
    """A report on a tile of which the program takes this share."""
    needed = ipusim.jit(jnp.sin).report(X).peak_tile_bytes
    target = dataclasses.replace(ipusim.target(), bytes_per_tile=round(needed / share))
    return ipusim.jit(jnp.sin, target=target).report(X)


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.89, "fits"), (0.91, "tight"), (1.09, "tight"), (1.11, "overflows")]
)
def test_tight_reaches_a_tenth_to_either_side(share, verdict, tmp_path):
    report = filling(share)
    assert (report.verdict, report.fits) == (verdict, share < 1)
    assert report.margin == pytest.approx(1 - share, abs=1e-3)
    assert f"{verdict}: " in str(report)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == verdict


def test_the_range_is_wider_for_rough_ops():
    def spread(report):
        least, most = report.seconds_range
        assert least < report.seconds < most
        return most / least

    def sorts(x):
        return jax.lax.fori_loop(0, 1000, lambda _, y: jnp.sort(y).T, x)

    assert spread(ipusim.jit(sorts).report(X)) > 2 * spread(filling(0.5))


def test_unknown_trips_give_an_unknown_verdict():
    def converge(x):
        return jax.lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)

    report = ipusim.jit(converge).report(X)
    assert (report.verdict, report.fits) == ("unknown", True)
    assert report.seconds_range[1] == math.inf
    assert "trips of the while" in report.unmodelled[0]


@pytest.mark.parametrize(("speed", "first"), [(1.02, "fits"), (1.2, "tight")])
def test_a_tight_plan_has_to_be_clearly_faster(speed, first):
    safe, tight = filling(0.5), filling(0.95)
    faster = dataclasses.replace(tight, host_seconds=tight.host_seconds / speed)
    plans = [Plan(ipusim.Options(), report) for report in (faster, safe)]
    assert min(plans, key=Plan.rank).report.verdict == first

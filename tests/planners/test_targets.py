import dataclasses

import numpy as np
import pytest

from ipusim.ir.errors import Error
from ipusim.lowering.tiles.targets import MAX_TILES, PRESETS, Target, target


@pytest.mark.parametrize(
    ("name", "sizes", "published"),
    [
        ("gc2", (2, 2), 124.5),
        ("gc2", (4, 4), 31.1),
        ("gc200", (2, 2), 250),
        ("bow", (2, 2), 348.6),
        ("c600", (2, 2), 280),
        ("c600", (1, 2), 560),
    ],
)
def test_peak_rates_are_the_published_ones(name, sizes, published):
    assert target(name).peak_flops(*sizes) / 1e12 == pytest.approx(published, rel=0.01)


def test_float_partials_halve_the_half_precision_peak():
    assert target("gc200").peak_flops(2, 4) == target("gc200").peak_flops(2, 2) / 2


def test_names_are_forgiving_and_pods_have_a_size():
    assert target("Bow Pod16") is target("bow_pod16") is PRESETS["bow-pod16"]
    assert (target("Bow Pod16").ipus, target("Pod256").ipus, target("Mk2").ipus) == (16, 256, None)


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(Error, match="Did you mean 'gc200'"):
        target("gc2000")
    with pytest.raises(Error, match="a name, a Target or the path"):
        target(200)


def test_replace_gives_an_equal_hashable_target_whatever_the_integer_type():
    small = dataclasses.replace(target("bow"), tiles=np.int64(64))
    assert {small} == {dataclasses.replace(target("bow"), tiles=64)}
    assert type(small.tiles) is int
    assert target(small) is small


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tiles", 0),
        ("tiles", MAX_TILES + 1),
        ("tiles", 1.5),
        ("tiles", True),
        ("ipus", 0),
        ("clock_hz", float("nan")),
        ("clock_hz", 1.85),
        ("bytes_per_tile", "624 KiB"),
        ("fp8", 1),
        ("name", ""),
    ],
)
def test_impossible_values_are_refused_by_name(field, value):
    with pytest.raises(Error, match=field):
        Target(**{field: value})


def test_a_file_changes_its_base(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b'\xef\xbb\xbfversion = 1\r\nbase = "bow"\r\ntiles = 2000\r\n')
    expected = dataclasses.replace(target("bow"), name="mine", tiles=2000)
    assert target(path) == target(str(path)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"tile = 3", "unknown key 'tile'. Did you mean 'tiles'"),
        (b"tiles = -3", "tiles must be a whole number"),
        (b"version = 2", "reads version 1"),
        (b'base = "bov"', "Did you mean 'bow'"),
        (b"base = 3", "base must name a target"),
        (b"[target]\ntiles = 3", "no sections"),
        (b"tiles = ", "not valid TOML"),
        ("tiles = 3".encode("utf-16"), "not UTF-8"),
        (b"", "is empty"),
        (b"#" * 100_000, "too large"),
        (None, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "bad.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Error, match=message) as caught:
        target(path)
    assert "bad.toml" in str(caught.value)

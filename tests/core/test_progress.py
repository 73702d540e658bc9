"""A long wait shows on a terminal, and nowhere else."""

import io
import sys
import time

import jax.numpy as jnp
import pytest

import ipusim
from ipusim._core import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed_by_a_first_call(monkeypatch, stream, patience=0.05):
    def slow_pass(_):
        deadline = time.monotonic() + patience
        while "preparing" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.005)

    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.005)
    function = ipusim.jit(jnp.tanh, options={"passes": {"final": slow_pass}})
    function(jnp.ones(3))
    first = stream.getvalue()
    function(jnp.ones(3))
    assert stream.getvalue() == first
    return first


def test_a_terminal_gets_one_line_which_is_wiped(monkeypatch):
    *lines, wiped, rest = printed_by_a_first_call(monkeypatch, Terminal(), 60).split("\r")
    assert any(line.startswith("ipusim: preparing the program (") for line in lines)
    assert wiped == " " * max(map(len, lines)) and not rest


@pytest.mark.parametrize(("kind", "switch"), [(io.StringIO, "1"), (Terminal, "0")])
def test_a_pipe_gets_nothing_and_the_line_can_be_switched_off(monkeypatch, kind, switch):
    monkeypatch.setenv("IPUSIM_PROGRESS", switch)
    assert not printed_by_a_first_call(monkeypatch, kind())


def test_a_call_that_fails_ends_its_wait():
    with pytest.raises(ZeroDivisionError):
        ipusim.jit(lambda x: 1 // 0)(jnp.ones(3))
    assert not progress._waits.activities


def test_a_closed_stream_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    assert ipusim.jit(lambda x: x + 3)(1.0) == 4

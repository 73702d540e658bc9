"""The IR as JSON and as Graphviz."""

import copy
import json
import os
import random
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder, from_json, to_dot, to_json
from tests.checks import assert_trees_close, normal
from tests.training.models import BATCH, PARAMS, trainer

HOSTILE = '<b>"x"</b> &lt; \\N =1+1'


def small_program(name="x"):
    body = Builder("body")
    total = body.input((2, 3))
    body.output(body.add(body.op("tanh", total), np.arange(3.0)))
    b = Builder()
    x, w = b.stream(name, (2, 4)), b.variable("w", np.arange(12).reshape(4, 3) / 12)
    with b.settings(priority=2.5):
        (y,) = b.loop(body, 2, carried=[b.matmul(x, w)])
    b.update(w, b.sub(w, *b.gradients(b.reduce(y), [w])))
    b.output(b.op("cast", y, dtype=jnp.bfloat16), "y")
    return b.program()


def test_a_saved_program_runs_as_the_original():
    program, inputs = small_program(), {"x": normal(2, 4)}
    for text in (
        to_json(program),
        *(path.read_bytes() for path in Path(__file__).parents[1].glob("stored/program_v*.json")),
    ):
        original, loaded = ipusim.compile(program), ipusim.compile(from_json(text))
        assert_trees_close(loaded.run(inputs), original.run(inputs), 0)
        assert_trees_close(loaded.read("w"), original.read("w"), 0)


@pytest.mark.parametrize("checkpoint", ["imported", "forward", "backward", "loops", "final"])
def test_every_checkpoint_of_a_step_reads_back(checkpoint, tmp_path):
    prepared = trainer(accumulation=2, replicas=2).inspect(PARAMS, BATCH)
    prepared.save(tmp_path / "step.json", checkpoint)
    assert str(from_json((tmp_path / "step.json").read_text())) == str(prepared.at(checkpoint))


def test_an_opaque_op_is_costed_but_refuses_to_run():
    loaded = ipusim.compile(from_json(ipusim.jit(jnp.sort).inspect(normal(3)).text(format="json")))
    assert loaded.report().cycles > 0
    with pytest.raises(ipusim.Error, match="JSON does not hold"):
        loaded.run({"a": normal(3)})


def test_fuzz_json():
    original, chance = json.loads(to_json(small_program())), random.Random(0)
    junk = [
        None,
        -1,
        0,
        1,
        2,
        10**12,
        0.5,
        "",
        "x",
        [],
        [[]],
        [1, 0],
        {},
        {"graph": 0},
        {"float": "nan"},
        True,
    ]
    refused = 0
    for _ in range(400 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))):
        node = data = copy.deepcopy(original)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.9):
                break
            node = node[key]
        if chance.random() < 0.2:
            del node[key]
        else:
            node[key] = chance.choice(junk)
        try:
            program = from_json(json.dumps(data))
            assert str(program) and to_dot(program) and ipusim.compile(program).report().cycles >= 0
        except ipusim.Error:
            refused += 1
    assert refused > 100


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_graphviz():
    svg = subprocess.check_output(["dot", "-Tsvg"], input=to_dot(small_program(HOSTILE)).encode())
    texts = [
        node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    ]
    assert HOSTILE in texts and "matmul" in texts

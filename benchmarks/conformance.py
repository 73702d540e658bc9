"""Runs ONNX's node tests through `ipusim.onnx_backend`.

Fails when a case listed in conformance_passing.txt no longer passes. `--update` rewrites the list.
"""

import argparse
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from ipusim import onnx_backend
from ipusim.ir.errors import Error

PASSING = Path(__file__).with_name("conformance_passing.txt")


def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return sorted(collect_testcases(None), key=lambda case: case.name)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def run_case(case):
    """Raises unless the outputs pass ONNX's own comparison, at the case's own tolerances."""
    prepared = onnx_backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        outputs = prepared.run([as_array(value) for value in inputs])
        expected = [as_array(value) for value in expected]
        Runner.assert_similar_outputs(expected, list(outputs), case.rtol, case.atol)


def outcome(case):
    """One of "passed", "refused" and "wrong", and the reason."""
    try:
        run_case(case)
    except Error as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the names that match")
    parser.add_argument("--update", action="store_true", help="record the cases that pass")
    parser.add_argument("--verbose", action="store_true", help="say why each other case does not")
    arguments = parser.parse_args()

    passed_before = set(PASSING.read_text().split())
    names = {"passed": set(), "refused": set(), "wrong": set()}
    for case in node_cases():
        if re.search(arguments.pattern, case.name):
            result, reason = outcome(case)
            names[result].add(case.name)
            if reason and (arguments.verbose or case.name in passed_before):
                print(f"{case.name} {result}: {' '.join(reason.split())[:300]}", flush=True)

    passed, others = names["passed"], names["refused"] | names["wrong"]
    print(
        f"onnx {onnx.__version__}: {len(passed):,} of {len(passed | others):,} node tests pass; "
        f"{len(names['refused'])} are refused and {len(names['wrong'])} differ"
    )
    if arguments.update:
        PASSING.write_text("".join(f"{name}\n" for name in sorted(passed_before - others | passed)))
        return 0
    if new := passed - passed_before:
        print(f"{len(new)} pass that are not listed yet; --update records them")
    if regressions := passed_before & others:
        print(f"{len(regressions)} that used to pass do not")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(main())

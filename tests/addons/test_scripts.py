"""`ipusim exec` on programs that are laid out as Graphcore's applications are."""

import subprocess
import sys
import textwrap

import ipusim

FILES = {
    "examples_utils/parsing/simple_parsing_tools.py": """
        import dataclasses
        @dataclasses.dataclass
        class Config: pass
    """,
    "popxl_addons/__init__.py": "from mpi4py import MPI",
    "popxl_addons/variable_factory.py": """
        class VariableFactory:
            meta_shape = None
            def __init__(self, shape, dtype, replica_grouping):
                vars(self).update(locals())
            def next_data(self, empty=False):
                raise MemoryError
            next_memmap = next_data
    """,
    "modelling/rotary_pos_embed_binding.cpp": "#include <popart/op.hpp>",
    "modelling/own_op.cpp": "#include <popart/op.hpp>",
    "statistics.cpp": "#include <poplar/Vertex.hpp>",
    "train.py": """
        import dataclasses, statistics, sys
        import cppimport.import_hook, popdist, popxl, popxl_addons
        from examples_utils.parsing.simple_parsing_tools import Config
        from modelling import rotary_pos_embed_binding
        from popxl.ops.collectives.collectives import to_collective_op
        from popxl.ops.negative_log_likelihood import REDUCTION_TYPE
        from popxl_addons.variable_factory import VariableFactory
        from telnetlib import FORWARD_X

        @dataclasses.dataclass
        class Sizes(Config):
            layers: int = 200

        @dataclasses.dataclass
        class Run(Config):
            sizes: Sizes = Sizes()

        assert rotary_pos_embed_binding.RotaryPosEmbedOp and not popdist.isPopdistEnvSet()
        popxl_addons.MPI.COMM_WORLD.Barrier()
        try:
            from modelling import own_op
        except ImportError as error:
            print(error)

        ir, layers = popxl.Ir(), Run().sizes.layers
        with ir.main_graph, popxl.in_sequence():
            factory = VariableFactory((4096, 4096), popxl.float16, ir.replica_grouping())
            buffer = popxl.remote_buffer(factory.shape, factory.dtype, layers)
            for n in range(layers):
                data = factory.next_memmap("weights", "w") if n % 2 else factory.next_data()
                popxl.remote_variable(data, buffer, n)
            total = popxl.ops.sum(popxl.ops.remote_load(buffer, 0))
            popxl.ops.host_store(popxl.d2h_stream((), popxl.float16), total)
        try:
            popxl.Session(ir, "ipu_hw")
        except Exception:
            print("caught")
        sys.exit("went on")
    """,
    "lacking.py": "import popxl_addons_of_another_name",
}


def execute(folder, *words):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    command = [sys.executable, "-m", "ipusim", "exec", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_a_report_of_gigabytes_of_weights_needs_none_of_them(tmp_path):
    done = execute(tmp_path, "--report-only", "--target=bow-pod16", "--reports=out", "train.py")
    assert done.returncode == 0, done.stderr
    assert "own_op.cpp is a C++ op" in done.stdout and "caught" not in done.stdout
    assert "holds 6.2 GiB" in done.stdout
    (saved,) = (tmp_path / "out").iterdir()
    assert "bow" in str(ipusim.Report.load(saved)).splitlines()[0]


def test_a_missing_package_is_named(tmp_path):
    done = execute(tmp_path, "lacking.py")
    assert "does not supply popxl_addons_of_another_name" in done.stderr

"""The calibration benchmark, on made-up rows: the published tables are not part of the project."""

import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from benchmarks import accuracy, models
from benchmarks.calibration import fit, kernels, networks
from benchmarks.calibration.rows import Row
from ipusim.lowering.tiles import constants

WINDOW = "batch_size=2;field=9x7;kernel_size=3;stride=2;padding_lower=1"
RECURRENT = "batch_size=2;sequence_size=3;input_size=8;output_size=16"
SHAPES = {
    "matmul_plus_c": "m=30;k=20;n=10",
    "fc_train": "num_groups=2;batch_size=4;input_size=20;output_size=5",
    "conv_train": f"{WINDOW};conv_groups=2;input_channels=3;output_channels=4",
    "maxpool_fwd_bwd": f"{WINDOW};channels=8",
    "reduce": "shape=4x50x8;dims=0+2;operation=SQUARE_ADD",
    "gather": "rows=50;features=6;num_indices=70",
    "scatter_add": "rows=50;features=6;num_indices=70",
    "embedding_gather_then_scatter_add": "shape=50x6;num_indices=70",
    "cholesky": "batches=2;a_rank=20",
    "triangular_solve": "batches=2;a_rank=20;b_rank=3;left_side=false",
    **dict.fromkeys(("lstm_fwd", "lstm_train", "gru_fwd", "gru_train"), RECURRENT),
}


def row(workload, shapes, cycles=1000):
    cells = {"target": "Mk2", "kind": "hardware", "workload": workload, "shapes": shapes}
    return Row(cells | {"dtype": "half", "tiles": "64", "options": "", "cycles": str(cycles)})


@pytest.mark.parametrize("workload", kernels.WORKLOADS)
def test_every_workload_is_rebuilt(workload):
    assert kernels.report(row(workload, SHAPES[workload])).compute_cycles > 0


def test_errors_are_those_of_the_public_report(tmp_path, capsys):
    x = jax.ShapeDtypeStruct((64, 64), jnp.float16)
    report = ipusim.jit(lambda a, b, c: a @ b + c, target="gc2").report(x, x, x)
    (tmp_path / "kernels.csv").write_text(
        "target,kind,workload,shapes,dtype,tiles,options,cycles,total_memory_bytes\n"
        f"Mk1,ipu_model,matmul_plus_c,m=64;k=64;n=64,half,1216,,{report.cycles / 1.25},"
        f"{report.total_bytes * 2}\n"
    )
    accuracy.main([str(tmp_path)])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "matmul_plus_c" in line)
    assert line.startswith("| matmul_plus_c | 1 | 25%, 25% |")
    assert line.endswith("| 50%, 50% |")


def test_a_folder_without_tables_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        accuracy.main([str(tmp_path)])
    assert "kernels.csv" in capsys.readouterr().err


def test_the_fit_recovers_a_constant_and_ignores_held_out_rows(monkeypatch, capsys):
    true = constants.SCATTER_WORD_CYCLES
    blanks = [row("scatter_add", f"rows={n};features=64;num_indices=8") for n in range(4000, 4004)]
    rows = [
        row("scatter_add", blank["shapes"], 1 if blank.held_out else kernels.report(blank).cycles)
        for blank in blanks
    ]
    assert {blank.held_out for blank in blanks} == {False, True}
    with monkeypatch.context() as patch:
        patch.setattr(fit, "FITTED", {"SCATTER_WORD_CYCLES": ("scatter_add",)})
        patch.setattr(constants, "SCATTER_WORD_CYCLES", 2 * true)
        fit.print_fit(rows)
    fit.forget_plans()
    assert float(capsys.readouterr().out.split("=")[1]) == pytest.approx(true, rel=0.1)


@pytest.mark.parametrize(
    ("model", "millions"), [(models.Bert(), 335), (models.ResNet(), 25.56), (models.Gpt(), 10.77)]
)
def test_the_models_have_their_known_sizes(model, millions):
    count = sum(leaf.size for leaf in jax.tree.leaves(model.params()))
    assert count / 1e6 == pytest.approx(millions, rel=0.01)


@pytest.mark.slow
def test_chunked_attention_gives_the_same_loss():
    whole, chunked = (
        models.Gpt(depth=1, width=12, heads=2, sequence=8, attention_chunks=n) for n in (1, 4)
    )
    params, batch = models.random_like((whole.params(), whole.batch(2)))
    np.testing.assert_allclose(chunked.loss(params, batch), whole.loss(params, batch), rtol=1e-5)


def test_the_sweep_example_plots_every_memory_size(tmp_path, monkeypatch, capsys):
    pytest.importorskip("plotly")
    page = tmp_path / "sweep.html"
    monkeypatch.setattr(sys, "argv", ["sweep_hardware.py", str(page)])
    runpy.run_path(Path(__file__).parents[2] / "examples/sweep_hardware.py", run_name="__main__")
    table = capsys.readouterr().out.splitlines()
    smallest, largest = table[2].split()[2], table[-2].split()[-1]
    assert smallest.endswith("*")
    assert float(largest) < float(smallest[:-1]) / 4
    assert "1024 KiB a tile" in page.read_text()


TINY = "layers=2;width=32;heads=2;hidden=64;vocab=64;seq=17;classes=10;image=32;patch=8;blocks=1/1"
STAGES = "ipus_per_replica=2;half_layers_per_stage=1/3;head_stage=2;recompute=layer;dropout=0.1"


@pytest.mark.parametrize("model", networks.NETWORKS)
def test_a_published_configuration_is_rebuilt(model, tmp_path, capsys):
    stages = "recompute_after=1.1" if model.startswith("resne") else STAGES
    train = f"task=train;dtype=half;micro_batch=2;replicas=2;masked=3;{stages};accumulation="
    (tmp_path / "whole_programs.csv").write_text(
        "id,target,ipus,model,model_shape,config,metric,value,unit\n"
        f"a,bow,4,{model},{TINY},{train}12,step_time,1,s\n"
        f"b,bow,4,{model},{TINY},{train}6,fits,1,bool\n"
        "c,bow,4,all_reduce_and_update,,from=a/b,time,1,ms\n"
    )
    accuracy.main([str(tmp_path), "--only", "whole_programs"])
    lines = capsys.readouterr().out.splitlines()
    step, _, update = (
        float(line.split("|")[5]) for line in lines if line[2:4] in ("a ", "b ", "c ")
    )
    assert 0 < update < 1000 * step
    assert "Of 2 configurations that are known to fit, 2 do." in lines

"""How far the machine model is from published figures.

    python -m benchmarks.accuracy FOLDER [--fit] [--only kernels|programs]

FOLDER holds kernels.csv and programs.csv; docs/accuracy.md describes them and the results.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.calibration import fit, kernels, programs
from benchmarks.calibration.rows import Row, read_rows

_KINDS = {"hardware": "Measured on hardware", "ipu_model": "Graphcore's estimator, not silicon"}


def print_kernels(rows: list[Row]) -> None:
    for kind, title in _KINDS.items():
        by_workload = defaultdict(list)
        for row in rows:
            if row["kind"] == kind:
                by_workload[row["workload"]].append(row)
        print(f"\n{title}: median and 90th-percentile error\n")
        print("| Workload | Rows | Cycles | Cycles, held-out rows | Total memory |")
        print("|---|---|---|---|---|")
        for workload, chosen in sorted(by_workload.items()):
            if workload not in kernels.WORKLOADS:
                print(f"| {workload} | {len(chosen)} | not rebuilt | | |")
                continue
            errors = [kernels.errors(row) for row in chosen]
            held_out = [e.cycles for e, row in zip(errors, chosen, strict=True) if row.held_out]
            memory = [e.memory for e in errors if e.memory is not None]
            columns = map(_summary, ([e.cycles for e in errors], held_out, memory))
            print(f"| {workload} | {len(chosen)} | {' | '.join(columns)} |", flush=True)


def print_programs(rows: list[Row]) -> None:
    print("\nSingle figures and whole programs\n")
    print("| Row | Source | Workload | Figure | Published | Predicted | Ratio |")
    print("|---|---|---|---|---|---|---|")
    skipped = []
    for row in rows:
        predicted, published = programs.predict(row), float(row["value"])
        if predicted is None:
            skipped.append(row["id"])
            continue
        if row["metric"] == "fits":
            figures = [("no", "yes")[int(fits)] for fits in (published, predicted)]
            figures.append("right" if published == predicted else "wrong")
        else:
            figures = [_figure(published), _figure(predicted), f"{predicted / published:.2f}"]
        cells = [row["id"], row["kind"], row["workload"], f"{row['metric']} ({row['unit']})"]
        print(f"| {' | '.join(cells + figures)} |", flush=True)
    print(f"\nNot rebuilt: {', '.join(skipped) or 'none'}.")


def _summary(errors: Sequence[float]) -> str:
    if not errors:
        return ""
    median, worst = np.percentile(np.abs(errors), (50, 90))
    return f"{median:.0%}, {worst:.0%}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare predictions with published figures.")
    parser.add_argument("folder", type=Path, help="holds kernels.csv and programs.csv")
    parser.add_argument("--only", choices=("kernels", "programs"), help="read just one table")
    parser.add_argument("--fit", action="store_true", help="refit the constants and print them")
    options = parser.parse_args(arguments)
    printers = {"kernels": print_kernels, "programs": print_programs}
    if options.fit:
        printers = {"kernels": fit.print_fit}
    elif options.only:
        printers = {options.only: printers[options.only]}
    tables = {options.folder / f"{name}.csv": printer for name, printer in printers.items()}
    if not any(path.is_file() for path in tables):
        parser.error(f"there is no {' and no '.join(map(str, tables))}")
    for path, printer in tables.items():
        if path.is_file():
            printer(read_rows(path))
        else:
            print(f"\nThere is no {path}.")


if __name__ == "__main__":
    main()

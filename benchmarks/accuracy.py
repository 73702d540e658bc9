"""How far the machine model is from published figures.

    python -m benchmarks.accuracy FOLDER [--fit] [--only kernels|programs|whole_programs]

FOLDER holds a CSV table of each name; docs/accuracy.md describes them and the results.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.calibration import fit, kernels, programs, whole_programs
from benchmarks.calibration.rows import Configuration, Row, read_rows

_KINDS = {"hardware": "Measured on hardware", "ipu_model": "Graphcore's estimator, not silicon"}
_RATES = ("throughput", "step_time")
_FILLED = ("bl01", "rn01")  # tuned to fill the chip, so twice their micro-batch should not fit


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


def print_whole_programs(rows: list[Row]) -> None:
    print("\nPublished configurations\n")
    print("| Row | Model | Figure | Published | Predicted | Ratio | KiB on a tile | Verdict |")
    print("|---|---|---|---|---|---|---|---|")
    table = {row["id"]: Configuration.of(row) for row in rows}
    skipped, errors, fits = [], [], []
    for name, config in table.items():
        predicted, published = whole_programs.predict(config, table), float(config["value"])
        if predicted is None:
            skipped.append(name)
            continue
        cells = [name, config["model"], f"{config['metric']} ({config['unit']})"]
        ratio = "" if config["metric"] == "fits" else f"{predicted / published:.2f}"
        cells += [_figure(published), _figure(predicted), ratio, *_memory(config)]
        print(f"| {' | '.join(cells)} |", flush=True)
        if config["metric"] in _RATES:
            is_time = config["metric"] == "step_time"
            errors.append(abs((published / predicted if is_time else predicted / published) - 1))
        if config["metric"] in (*_RATES, "fits") and published:
            fits.append(whole_programs.report(config).fits)
    if errors:
        print(
            f"\nRates are off by {np.median(errors):.1%} in the median, {max(errors):.1%} at worst."
        )
    print(f"Of {len(fits)} configurations that are known to fit, {sum(fits)} do.")
    for name in filter(table.__contains__, _FILLED):
        doubled = table[name].changed(micro_batch=2 * table[name].count("micro_batch"))
        print("With twice the micro-batch, {} needs {} KiB: {}.".format(name, *_memory(doubled)))
    print(f"Not rebuilt: {', '.join(skipped) or 'none'}.")


def _memory(config: Configuration) -> list[str]:
    if not whole_programs.is_rebuilt(config):
        return ["", ""]
    report = whole_programs.report(config)
    return [str(report.peak_tile_bytes // 1024), report.verdict]


def _summary(errors: Sequence[float]) -> str:
    if not errors:
        return ""
    median, worst = np.percentile(np.abs(errors), (50, 90))
    return f"{median:.0%}, {worst:.0%}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare predictions with published figures.")
    printers = {
        "kernels": print_kernels,
        "programs": print_programs,
        "whole_programs": print_whole_programs,
    }
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument("--only", choices=list(printers), help="read just one table")
    parser.add_argument("--fit", action="store_true", help="refit the constants and print them")
    options = parser.parse_args(arguments)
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

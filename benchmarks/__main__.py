"""`python -m benchmarks [name ...]` runs each bench_<name>.py in a process of its own."""

import subprocess
import sys
from pathlib import Path

known = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
chosen = sys.argv[1:] or known
if unknown := set(chosen) - set(known):
    sys.exit(f"No benchmark {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}.")
failed = []
for name in chosen:
    print(f"\n# {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

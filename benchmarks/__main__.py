"""Times each stage beside its peer, in one run, and prints the ratios."""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.timing import HEADER

_ON_REAL_DATA = ("commands", "many_cities", "photo_commands", "decoding", "stages", "areas", "report")
NAMES = (*_ON_REAL_DATA, "step", "sampling", "encoder", "knn", "eight_gpus")


def run(name: str, data: Path | None) -> None:
    """Print the rows of one benchmark, or say that it needs the folder of real data."""
    measure = import_module(f"benchmarks.{name}").measure
    if name in _ON_REAL_DATA and data is None:
        print(f"Left out, since it needs real data: {name}. Run: make bench DATA=FOLDER")
        return
    results = measure(data) if name in _ON_REAL_DATA else measure()
    for result in results:
        print(result, flush=True)


def main() -> None:
    """Run the chosen benchmark, or each of them in a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the folder of real data")
    parser.add_argument("--only", choices=NAMES)
    arguments = parser.parse_args()
    if arguments.only:
        run(arguments.only, arguments.data.resolve() if arguments.data else None)
        return
    print(HEADER, flush=True)
    for name in NAMES:
        # A process for each, so that one's threads and memory do not weigh on the next.
        subprocess.run([sys.executable, "-m", "benchmarks", *sys.argv[1:], "--only", name], check=True)


if __name__ == "__main__":
    main()

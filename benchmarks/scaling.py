"""How time, compile time and peak memory grow. Each fit has a process of its own, so that the peak is its own."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile

import jax
import numpy as np
from common import fit, make_data, plain_boosting, print_header, print_row, print_setup, timed

import jaxens as je

LEARNERS = {
    "boost": lambda size: plain_boosting(n_rounds=size),
    "forest": lambda n: je.random_forest(n_members=n),
}
# A learner, its rounds or members, rows and columns.
GROWTH = [
    ("boost", 100, 200_000, 28),
    ("boost", 100, 2_000_000, 28),
    ("boost", 100, 200_000, 280),
    ("forest", 10, 200_000, 28),
    ("forest", 10, 2_000_000, 28),
    ("forest", 10, 200_000, 280),
]
LARGE = [("forest", 100, 1_000_000, 28), ("boost", 100, 10_000_000, 28)]
COMPILING = [(kind, size, 2000, 28) for kind in LEARNERS for size in (100, 1000)]


def measure(kind, size, n_rows, n_features):
    """Compile time is what JAX reports, so that one call is enough."""
    compiling = []
    jax.monitoring.register_event_time_span_listener(
        lambda event, start, end, **_: compiling.append((start, end)) if "/compile/" in event else None
    )
    X, y = make_data(n_rows, n_features)
    seconds = timed(lambda: fit(LEARNERS[kind](size), X, y))[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds - covered(compiling), covered(compiling), peak / 1e9, X.nbytes / 1e9


def covered(spans):
    """The length of the union of the spans, which nest and overlap."""
    starts, ends = np.array(sorted(spans)).T
    reached = np.maximum.accumulate(ends)
    return np.sum(reached - np.maximum(starts, np.append(starts[0], reached[:-1])))


def report(case, scale, note="", environment=None):
    kind, size, n_rows, n_features = case
    n_rows = max(int(n_rows * scale), 200)
    command = [sys.executable, __file__, "--one", *map(str, (kind, size, n_rows, n_features))]
    figures = subprocess.check_output(command, text=True, env=os.environ | (environment or {})).split()
    print_row(f"{kind} of {size:,}, {n_rows:,} x {n_features}{note}", *(f"{float(each):.2f}" for each in figures))


def report_with_cache(case, scale):
    with tempfile.TemporaryDirectory() as folder:
        cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for note in ", cache empty", ", cache filled":
            report(case, scale, note, cache)


if __name__ == "__main__":
    parts = {"growth": GROWTH, "compiling": COMPILING, "cache": COMPILING[::2], "large": LARGE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of rows")
    parser.add_argument("--one", nargs=4, metavar=("LEARNER", "SIZE", "ROWS", "COLUMNS"), help="measure one fit")
    args = parser.parse_args()
    if args.one:
        print(*measure(args.one[0], *map(int, args.one[1:])))
        sys.exit()
    print_setup()
    print_header("work", "fitting, s", "compiling, s", "peak, GB", "X, GB")
    for name in args.only:
        for case in parts[name]:
            (report_with_cache if name == "cache" else report)(case, args.scale)

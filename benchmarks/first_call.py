"""Prints the seconds that a process's first fit takes, and then those of a later one. speed.py runs it."""

import argparse
from functools import partial

import jax
from common import fit, make_data, plain_boosting, timed

import jaxens as je

LEARNERS = {"booster": partial(plain_boosting, min_leaf_weight=20), "forest": je.random_forest}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner", choices=LEARNERS)
    parser.add_argument("n_rows", type=int)
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    X, y = make_data(args.n_rows)
    first, *later = (timed(lambda: fit(LEARNERS[args.learner](), X, y))[1] for _ in range(3))
    print(first, min(later))

"""Boosting across processes that each hold their own rows. After a failure, a new run resumes from the checkpoint.

On each host: python several_hosts.py COORDINATOR:PORT PROCESSES THIS_PROCESS CHECKPOINT

CHECKPOINT is a path, such as common/model.npz, on storage that all the hosts share.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

import jaxens as je

N_CHUNKS = 3
CHUNK = je.gradient_boosting(n_rounds=10, max_depth=2, subsample=0.8)


def rows_of(process):
    """In place of reading this process's files. Every process needs the same number of rows."""
    rng = np.random.default_rng(process)
    X = rng.normal(process, 1, (1000, 4)).astype(np.float32)
    return X, X[:, 0] * X[:, 1] + rng.normal(size=1000).astype(np.float32)


def count_rounds(model):
    return 0 if model is None else model.learner.n_rounds


def resume(checkpoint):
    """The saved model, if any. Processes that resumed from different rounds would wait for each other for ever."""
    model = je.load(checkpoint) if checkpoint.exists() else None
    rounds = multihost_utils.process_allgather(np.int32(count_rounds(model)))
    if rounds.min() != rounds.max():
        raise RuntimeError(f"give every process the same checkpoint: theirs have {rounds.tolist()} rounds")
    return model


def main(address, n_processes, process, checkpoint):
    jax.distributed.initialize(
        address,
        n_processes,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=20,
    )
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    X, y = (jax.make_array_from_process_local_data(sharding, own) for own in rows_of(process))

    model = resume(checkpoint)
    while count_rounds(model) < N_CHUNKS * CHUNK.n_rounds:
        # With the same key for every chunk, the result is that of one long fit.
        model = je.fit(jax.random.key(0), CHUNK, X, y, init=model)
        if process == 0:
            je.save(model, checkpoint)  # The former file stays whole until the new one is on disk.
        # No process reports rounds that a failure could still lose.
        multihost_utils.sync_global_devices("saved")
        print(f"{count_rounds(model)} rounds, loss {model.params.train_loss[-1]:.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))

"""Batch inference on a Dask cluster: run a model of one input over the rows of a .npy file.

    pip install "dask[distributed]"
    python examples/dask_batch.py model.onnx rows.npy results.npy

A session pickles as its model's path, so every worker must see that file. Workers that share a
cache folder (ONNXJIT_CACHE_DIR) compile the model once between them.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

import onnxjit


def local_cluster(workers: int) -> LocalCluster:
    """Each worker is a process that runs one batch at a time."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


def open_session(model: str, workers: int) -> onnxjit.InferenceSession:
    """By default every worker would start a thread for every core, so each is given its share instead."""
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = max(1, CPU_COUNT // workers)
    return onnxjit.InferenceSession(model, options)


def predict(batch: np.ndarray, session: onnxjit.InferenceSession) -> np.ndarray:
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def predict_all(client: Client, session: onnxjit.InferenceSession, batches: Sequence[np.ndarray]) -> np.ndarray:
    # Sent once, so that each worker keeps one session for all of its batches.
    shared = client.scatter(session, broadcast=True, hash=False)
    first, *others = client.scatter(list(batches), hash=False)
    # The first batch goes alone: one worker compiles, and the others then find the code in the cache.
    results = [client.submit(predict, first, shared).result()]
    results += client.gather(client.map(predict, others, session=shared))
    return np.concatenate(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows")
    parser.add_argument("results")
    parser.add_argument("--workers", type=int, default=CPU_COUNT)
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()

    rows = np.load(arguments.rows)
    batches = np.split(rows, range(arguments.batch_size, len(rows), arguments.batch_size))
    session = open_session(arguments.model, arguments.workers)
    with local_cluster(arguments.workers) as cluster, Client(cluster) as client:
        np.save(arguments.results, predict_all(client, session, batches))


if __name__ == "__main__":
    main()

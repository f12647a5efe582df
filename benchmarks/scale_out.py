"""Fits to an array on disk through a Dask cluster: python benchmarks/scale_out.py FOLDER [ROWS]

FOLDER gets the data, 168 bytes a row: 8.4 GB for the default of 5e7 rows. It is kept for the next run.
"""

import sys
import threading
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster
from distributed.protocol import pickle
from harness import make_data

import lossform as lf
from lossform.data import lazy

PARTITION = 500_000
LOSSES = (lf.Huber(1.345), lf.Huber(), lf.L1(), lf.LInf())


def write(folder, rows):
    folder.mkdir(exist_ok=True)
    coef = np.random.default_rng(0).normal(size=20)
    for i in range(rows // PARTITION):
        if not (folder / f"y{i}.npy").exists():
            X, y = make_data(PARTITION, 20, seed=i + 1, coef=coef)
            np.save(folder / f"X{i}.npy", X)
            np.save(folder / f"y{i}.npy", y)


def read(folder, name, rows, shape):
    load = dask.delayed(np.load)
    files = (load(str(folder / f"{name}{i}.npy"), mmap_mode="r") for i in range(rows // PARTITION))
    return da.concatenate([da.from_delayed(file, (PARTITION, *shape), float) for file in files])


def private_bytes(process):
    """Resident memory that no file backs."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(work, processes):
    """The result, the passes over the data, and the peak private memory of any one process."""
    peak, done, passes, total = [0], threading.Event(), [], lazy.LazyRows.total

    def watch():
        while not done.wait(0.05):
            peak[0] = max(peak[0], *map(private_bytes, processes))

    def counted(rows, visit, merge):
        result = total(rows, visit, merge)
        first = 0 if passes else rows.first.X.nbytes + 3 * rows.first.y.nbytes  # the sample of the first pass
        passes.append((len(pickle.dumps(visit)), len(pickle.dumps(result)) + first))
        return result

    threading.Thread(target=watch).start()
    lazy.LazyRows.total = counted
    try:
        return work(), passes, peak[0]
    finally:
        lazy.LazyRows.total = total
        done.set()


def main(folder, most=50_000_000):
    folder, most = Path(folder), int(float(most))
    write(folder, most)
    print("| Loss | Rows | Workers | Time | Passes | Peak private memory | Sent to a worker | Returned | Kept rows |")
    print("|---|---|---|---|---|---|---|---|---|")
    for workers, sizes in ((2, (most // 4, most)), (1, (most,))):
        with LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster):
            processes = [psutil.Process(), *psutil.Process().children()]
            lf.fit(read(folder, "X", 4 * PARTITION, (20,)), read(folder, "y", 4 * PARTITION, ()))  # imports
            for loss in LOSSES:
                for rows in sizes:
                    X, y = read(folder, "X", rows, (20,)), read(folder, "y", rows, ())
                    fit, passes, peak = measure(lambda X=X, y=y, loss=loss: lf.fit(X, y, loss), processes)
                    sent, returned = np.sum(passes, axis=0)
                    cells = (
                        loss,
                        f"{rows:.3g}",
                        workers,
                        f"{fit.seconds:.1f} s",
                        len(passes) + 1,
                        f"{peak / 1e9:.2f} GB",
                    )
                    cells += (f"{sent / 1e3:.0f} kB", f"{returned / 1e6:.1f} MB", f"{fit.effort.kept_rows:,}")
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

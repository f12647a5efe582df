"""Timing lossform beside its peers, each in a process of its own with capped time and memory."""

import multiprocessing
import resource
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from threadpoolctl import threadpool_limits

PEER_SECONDS, PEER_BYTES = 150, 16 * 2**30


def make_data(n, p, seed=0, active=None, coef=None):
    """Columns with correlation 0.7^|i−j|, t(3) noise, and a tenth of the responses shifted by 10."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = 0.7 * X[:, j - 1] + np.sqrt(0.51) * X[:, j]
    coef = rng.normal(size=p) if coef is None else coef
    if active:
        coef[rng.permutation(p)[active:]] = 0
    return X, X @ coef + 1 + rng.standard_t(3, n) + 10 * (rng.random(n) < 0.1)


@dataclass
class Case:
    """`ours` and each peer take (X, y). `score` turns what they return into a number: lower is better."""

    name: str
    data: Callable
    ours: Callable
    peers: dict[str, Callable]
    score: Callable


@dataclass
class Timed:
    """What a peer returns if it measures its own time, as those in another language do."""

    result: object
    seconds: float


def median_time(work, budget=1.0, least=3):
    """The median of up to 31 runs after a warm-up; one run, if it takes over three seconds."""
    times = []
    while len(times) < 32 and (len(times) <= least or sum(times[1:]) < budget):
        started = perf_counter()
        result = work()
        times.append(perf_counter() - started)
        if isinstance(result, Timed):
            return result.seconds, result.result
        if len(times) > 1 and times[-1] > 3 or times[-1] > 15:
            return times[-1], result
    return float(np.median(times[1:])), result


def isolated(work, threads=(None,)):
    """(seconds, result) at the best of these BLAS thread counts; (∞, why) if it fails or passes a cap."""

    def child(pipe):
        resource.setrlimit(resource.RLIMIT_AS, (PEER_BYTES, PEER_BYTES))
        warnings.simplefilter("ignore")
        runs = []
        try:
            for count in threads:
                if not runs or runs[0][0] < 3:
                    with threadpool_limits(count):
                        runs.append(median_time(work))
            pipe.send(min(runs, key=lambda run: run[0]))
        except Exception as error:
            pipe.send((np.inf, type(error).__name__))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(PEER_SECONDS) else (np.inf, "too slow")
    except EOFError:
        return np.inf, "crashed"
    finally:
        process.kill()
        process.join()


def show(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def print_table(cases, only=""):
    """lossform runs at default settings. Each peer gets the better of one BLAS thread and the default."""
    print("| Problem | lossform | Peers | Ratio | Score |\n|---|---|---|---|---|")
    for case in cases:
        if only not in case.name:
            continue
        X, y = case.data()
        seconds, result = isolated(lambda case=case, X=X, y=y: case.ours(X, y))
        runs = {name: isolated(lambda peer=peer, X=X, y=y: peer(X, y), (1, None)) for name, peer in case.peers.items()}
        best, theirs = min(runs.values(), key=lambda run: run[0])
        peers = ", ".join(f"{name} {show(time) if time < np.inf else why}" for name, (time, why) in runs.items())
        if max(seconds, best) == np.inf:
            print(f"| {case.name} | {show(seconds) if seconds < np.inf else result} | {peers} | | |")
            continue
        ours, theirs = case.score(X, y, result), case.score(X, y, theirs)
        excess = (ours - theirs) / abs(theirs)
        cells = case.name, show(seconds), peers, f"{best / seconds:.3g}×"
        print(f"| {' | '.join(cells)} | {excess:+.0e} |", flush=True)

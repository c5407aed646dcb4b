"""Paired timing: ours and the peer's run in turn, many times, so that both meet the same machine."""

import gc
import statistics
import time
from dataclasses import dataclass


@dataclass
class Row:
    """Medians in microseconds, and the quartiles of the paired ratios ours / peer."""

    work: str
    peer: str
    ours_us: float
    peer_us: float
    ratios: list
    target: float | None = None


def seconds(job):
    """The time that `job` takes. A job with a set-up returns its own measure, as a float."""
    gc.collect(0)
    start = time.perf_counter()
    own = job()
    return own if isinstance(own, float) else time.perf_counter() - start


def compare(work, ours, peer_name, peer, *, count=1, target=None, rounds=15, floor=None):
    """Time two jobs that each do `count` units of work. `floor` is a job to subtract from both."""
    jobs = [ours, peer] + ([floor] if floor else [])
    for job in jobs:
        job()
    pairs = []
    for turn in range(rounds):
        taken = {job: seconds(job) for job in (jobs if turn % 2 else jobs[::-1])}
        base = taken.get(floor, 0.0)
        pairs.append([(taken[job] - base) / count * 1e6 for job in (ours, peer)])
    ours_us, peer_us = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = statistics.quantiles([a / (peer_us if floor else b) for a, b in pairs], n=4)
    return Row(work, peer_name, ours_us, peer_us, ratios, target)


def show(rows):
    """Print rows as a Markdown table, each as soon as it is measured."""
    print("| Work | Peer | Ours, us | Peer, us | Ratio (quartiles) | Target |\n|---|---|--:|--:|--:|---|")
    for row in rows:
        low, middle, high = row.ratios
        digits = 3 if abs(middle - 1) < 0.05 else 2
        verdict = "" if row.target is None else f"{row.target} {'met' if middle <= row.target else 'MISSED'}"
        print(
            f"| {row.work} | {row.peer} | {row.ours_us:,.2f} | {row.peer_us:,.2f} "
            f"| {middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f}) | {verdict} |",
            flush=True,
        )

"""Timing of peers in turns, so that drift in the machine's speed hits all of them alike."""

import statistics
import time

WARM_UPS = 2  # calls that are not timed; the first one compiles


def paired_ratio(seconds, reference):
    """The median, over the turns, of one peer's time over another's. Drift cancels in it."""
    return statistics.median(a / b for a, b in zip(seconds, reference, strict=True))


def in_turns(peers, rounds):
    """The seconds of each call of `{name: function}`. A function must wait for its result."""
    times = {name: [] for name in peers}
    for function in peers.values():
        for _ in range(WARM_UPS):
            function()
    for turn in range(rounds):
        names = list(peers)
        for name in names[::-1] if turn % 2 else names:
            start = time.perf_counter()
            peers[name]()
            times[name].append(time.perf_counter() - start)
    return times


def table(header, rows):
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()

"""Runs many programs, and the applications, in all configurations. Ends with a tally."""

import argparse
import collections
import concurrent.futures
import os
import re
import subprocess
import sys
import time

from tests.differential import families
from tests.differential.configurations import SETTINGS, VARIABLES, command

# How many of each hundred seeds go to a configuration. Torch compiles nothing, so it gets most.
SHARES = {"torch": 82, "jax": 8, "tensorflow": 5, "tf_keras": 5}
# A fresh process gives back what the frameworks never free.
SEEDS_A_PROCESS = {"torch": 300, "jax": 40, "tensorflow": 30, "tf_keras": 30}
MOST_UNSOUND = 0.03
VERDICT = re.compile(r"^(agreed|failed|unsound) (\w+) in .*\n(?:  .*\n)*", re.M)


def chunks(configurations, first, count):
    """`(configuration, seeds)`. No two configurations get the same seed."""
    total = sum(SHARES[name] for name in configurations)
    start, share = first, 0
    for name in configurations:
        share += SHARES[name]
        stop = first + count * share // total
        for seed in range(start, stop, SEEDS_A_PROCESS[name]):
            yield name, [str(each) for each in range(seed, stop)[: SEEDS_A_PROCESS[name]]]
        start = stop


def run(configuration, cases):
    """`{case: (verdict, report)}`, from fresh interpreters with all of XLA's optimisations."""
    environment = SETTINGS | dict(os.environ) | VARIABLES[configuration] | {"XLA_FLAGS": ""}
    results = {}
    while left := [case for case in cases if case not in results]:
        process = subprocess.run(
            [sys.executable, "-m", "tests.differential", *left],
            env=environment,
            capture_output=True,
            text=True,
        )
        results |= {found[2]: (found[1], found[0]) for found in VERDICT.finditer(process.stdout)}
        if crashed := next((case for case in left if case not in results), None):
            report = f"failed {crashed}: exit status {process.returncode}\n{process.stderr[-1500:]}"
            results[crashed] = "failed", f"{report}\n  again: {command(configuration, crashed)}\n"
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="programs, in all")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument(
        "--applications", nargs="*", choices=SHARES, help="where they run; by default, as --only"
    )
    options = parser.parse_args()
    work = [(*chunk, "programs") for chunk in chunks(options.only, options.first, options.count)]
    for name in options.only if options.applications is None else options.applications:
        work += [(name, [family], "applications") for family in families.of(name)]

    started, tallies = time.monotonic(), collections.defaultdict(collections.Counter)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        jobs = {pool.submit(run, name, cases): (name, kind) for name, cases, kind in work}
        for done, job in enumerate(concurrent.futures.as_completed(jobs), 1):
            for verdict, report in job.result().values():
                tallies[jobs[job]][verdict] += 1
                if verdict != "agreed":
                    print(f"{jobs[job][0]}: {report}")
            print(f"{done} of {len(jobs)} done, {time.monotonic() - started:.0f} s", flush=True)

    everything = sum(tallies.values(), collections.Counter())
    for key, tally in [*sorted(tallies.items()), (("in", "all"), everything)]:
        print(
            f"{' '.join(key)}: {tally.total()} run, {tally['failed']} failed, "
            f"{tally['unsound']} on which stock Keras fails or is wrong"
        )
    too_many = any(t["unsound"] > 1 + MOST_UNSOUND * t.total() for t in tallies.values())
    if too_many:
        print("Too many programs prove nothing. Mend the generator.")
    return bool(everything["failed"]) or too_many


if __name__ == "__main__":
    sys.exit(main())

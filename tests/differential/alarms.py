"""`check` on generated programs, all of which are correct: no error, and a warning on under 1%."""

import argparse
import dataclasses
import gc
import sys
import warnings

from safelayers import check
from tests.differential import callbacks, data, generator, models, pieces, runner
from tests.differential.program import BATCH

EPOCHS = 120  # An epoch has three steps, and a BatchNormalization needs 300 in all.


def reports(seeds):
    """Even seeds have our parts, and odd ones are on stock Keras."""
    found = {}
    for seed in seeds:
        program = dataclasses.replace(generator.generate(seed), planned_steps=3 * EPOCHS)
        rows = (data.draw(program, count) for count in (program.training_rows, program.test_rows))
        (x, y, weights), held_out = (runner.arguments(program, each) for each in rows)
        options = {"sample_weight": weights, "validation_data": held_out, "seconds": None}
        # To try a whole run is slow, so only some programs have a length.
        has_length = program.optimizer_option in ("schedule", "warm_up") or seed % 5 == 0
        options |= {"epochs": EPOCHS if has_length else None, "shuffle": False}
        options["callbacks"] = callbacks.make(program, is_validated=True)
        with pieces.policy(program.policy):
            model = models.compiled(program, ours=seed % 2 == 0)
            found[seed] = check(model, x, y, BATCH, verbose=False, **options)
        gc.collect()
        gc.freeze()
    return found


def complaints(found):
    def has_met_a_failure(report):
        return any(reason.startswith("it met") for reason in report.not_run.values())

    warned = [seed for seed, report in found.items() if report.findings]
    wrong = [seed for seed, report in found.items() if not report.ok or has_met_a_failure(report)]
    seeds = warned if len(warned) >= 0.01 * len(found) else []
    return [f"seed {seed}: {found[seed]}" for seed in sorted({*wrong, *seeds})]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found = reports(range(options.first, options.first + options.count))
    print(*complaints(found), sep="\n\n")
    warned = {seed: report.findings[0].code for seed, report in found.items() if report.findings}
    errors = sum(not report.ok for report in found.values())
    print(f"{len(found)} programs, {errors} with an error, {len(warned)} with a finding: {warned}")
    return bool(complaints(found))


if __name__ == "__main__":
    sys.exit(main())

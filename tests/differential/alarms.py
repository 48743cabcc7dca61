"""`check` on generated programs that are correct: no error, and a false warning on under 1%.

Their optimizers and rates are drawn at random, so some runs really are too slow to learn. A warning
of that is true if two real runs of `fit` bear it out.
"""

import argparse
import dataclasses
import gc
import sys
import warnings
from unittest import mock

from safelayers import check
from tests.differential import callbacks, data, generator, models, optimizers, pieces, runner
from tests.differential.program import BATCH
from tests.support import keras

EPOCHS = 120  # An epoch has three steps, and a BatchNormalization needs 300 in all.


def _program(seed):
    return dataclasses.replace(generator.generate(seed), planned_steps=3 * EPOCHS)


def is_really_slow(seed):
    """Whether plain Adam ends at a far lower loss than the program's optimizer, on stock Keras."""
    program = _program(seed)
    x, y, weights = runner.arguments(program, data.draw(program, program.training_rows))

    def last_loss(make_optimizer):
        with pieces.policy(program.policy), mock.patch.object(optimizers, "make", make_optimizer):
            model = models.compiled(program, ours=False)
            run = model.fit(x, y, BATCH, EPOCHS, 0, sample_weight=weights, shuffle=False)
        return min(run.history["loss"][-10:])

    own = last_loss(optimizers.make)
    faster = (last_loss(lambda _, rate=rate: keras.optimizers.Adam(rate)) for rate in (0.03, 0.1))
    return any(loss < 0.8 * own for loss in faster)


def false_alarms(found):
    """The codes of each seed's findings, but for true warnings of a slow run."""
    codes = {seed: [finding.code for finding in report.findings] for seed, report in found.items()}
    return {
        seed: each
        for seed, each in codes.items()
        if each and not (each == ["slow_run"] and is_really_slow(seed))
    }


def reports(seeds):
    """Even seeds have our parts, and odd ones are on stock Keras."""
    found = {}
    for seed in seeds:
        program = _program(seed)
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


def complaints(found, warned):
    def has_met_a_failure(report):
        return any(reason.startswith("it met") for reason in report.not_run.values())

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
    warned = false_alarms(found)
    print(*complaints(found, warned), sep="\n\n")
    errors = sum(not report.ok for report in found.values())
    slow = sum(bool(report.findings) for report in found.values()) - len(warned)
    print(f"{len(found)} programs, {errors} with an error, {slow} rightly called slow.")
    print(f"{len(warned)} with another finding: {warned}")
    return bool(complaints(found, warned))


if __name__ == "__main__":
    sys.exit(main())

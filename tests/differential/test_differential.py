"""Generated programs give the same numbers with our parts as on stock Keras, and as float64."""

import itertools

import pytest

from tests.differential import alarms, heads, runner, scoring, soak, variants
from tests.differential.agreement import Disagreement
from tests.differential.bodies import PARTS
from tests.differential.configurations import command
from tests.differential.generator import generate
from tests.differential.objectives import OBJECTIVES
from tests.differential.overrides import OVERRIDES
from tests.support import CONFIGURATION, KERAS, keras

# Compiling takes nearly all the time, and torch compiles nothing.
SEEDS = range(80 if CONFIGURATION == "torch" else 3)


def is_small(program):
    return (
        len(program.outputs) == len(program.body) == program.steps_per_execution == 1
        and program.outputs[0].task != "ctc"
        and not PARTS[program.body[0]].loops
        and (program.training_rows, program.test_rows, program.policy) == (12, 8, "float32")
        and (program.mode == "xla" or CONFIGURATION != "jax")
        and not program.overrides
    )


def first_seed(wanted):
    programs = map(generate, range(20_000))
    return next(p.seed for p in programs if is_small(p) and wanted(p, p.outputs[0]))


def fault_of_this_keras(program):
    if CONFIGURATION != "tf_keras" and KERAS < (3, 12):
        if any(x.padded for x in program.outputs):
            return "this Keras misweighs a mask in its own losses and metrics"
        if program.padding and program.policy != "float32":
            return "this Keras loses a mask where it casts, which a SafeModel refuses"
    return None


def check(seed):
    program = generate(seed)
    if fault := fault_of_this_keras(program):
        pytest.skip(fault)
    try:
        runner.check(program)
    except Exception as error:
        error.add_note(f"{program}\nagain: {command(CONFIGURATION, seed)}")
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program(seed):
    check(seed)


def learns_with_adam(program, output):
    is_plain = program.optimizer == "adam" and program.optimizer_option is None
    return is_plain and not output.tail and output.smoothing > 0


def test_check_raises_no_false_alarm():
    sound = [seed for seed in range(80) if not fault_of_this_keras(generate(seed))]
    reports = alarms.reports(sound[: 50 if CONFIGURATION == "torch" else 1])
    assert alarms.complaints(reports, alarms.false_alarms(reports)) == []


@pytest.mark.only("torch")
def test_a_run_that_learns_is_not_taken_for_a_slow_one():
    assert not alarms.is_really_slow(first_seed(learns_with_adam))


def weighs_its_own_penalties(program, output):
    weighs = program.objective == "weighed_penalties" and not output.marks
    return weighs and program.safety == "safe_model"


def has_a_perceptual_loss(program, output):
    return program.safety == "safe_model" and output.task == "perceptual" and not program.objective


def ends_in_a_quotient(program, output):
    return (
        program.mode == "xla"
        and output.tail == ("temperature",)
        and output.task == "sparse"
        and output.our_loss
        and not program.objective
    )


@pytest.mark.parametrize("wanted", [weighs_its_own_penalties, has_a_perceptual_loss])
def test_the_first_program_that(wanted):
    check(first_seed(wanted))


@pytest.mark.only("tensorflow", "tf_keras", "jax")
def test_logits_that_xla_may_compute_twice_and_round_apart():
    # In a fresh interpreter, since the suite turns off optimisations that may fuse a * b - c.
    seed = str(first_seed(ends_in_a_quotient))
    verdict, report = soak.run(CONFIGURATION, [seed])[seed]
    assert verdict == "agreed", report


def is_a_plain_regression(program, output):
    plain = not program.objective and program.optimizer_option is None and not output.padded
    is_mse = output.task == "regression" and not output.regression_loss
    return plain and is_mse and program.optimizer == "sgd"


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [
        (lambda loss: 1.001 * loss, "loss"),
        (lambda loss: 1.01 * loss - 0.01 * keras.ops.stop_gradient(loss), "loss|weight"),
    ],
    ids=["value", "gradient"],
)
def test_the_net_sees_a_small_error(monkeypatch, spoil, symptom):
    def spoilt(y_true, y_pred):
        return spoil(keras.losses.mean_squared_error(y_true, y_pred))

    class Spoilt(keras.losses.Loss):
        call = staticmethod(spoilt)

    program, right = generate(first_seed(is_a_plain_regression)), scoring.loss
    runner.check(program)
    monkeypatch.setattr(
        scoring,
        "loss",
        lambda output, ours, critic: Spoilt() if ours else right(output, ours, critic),
    )
    with pytest.raises(Disagreement, match=symptom):
        runner.check(program)


def test_the_generator_reaches_every_part():
    programs = [generate(seed) for seed in range(1500)]
    outputs = [output for program in programs for output in program.outputs]
    for table, used in [
        (PARTS, [program.body for program in programs]),
        (OVERRIDES, [program.overrides for program in programs]),
        (OBJECTIVES, [[program.objective] for program in programs]),
        (heads.HEADS, [[output.head] for output in outputs]),
        (variants.LOSSES, [[output.variant] for output in outputs]),
        (variants.METRICS, [[output.more_metrics] for output in outputs]),
        (heads.TAILS, [output.tail for output in outputs]),
    ]:
        assert {name for name in table if table[name].odds} <= set(itertools.chain(*used))


def test_the_soak_gives_out_each_seed_once():
    given = [seed for _, seeds in soak.chunks(list(soak.SHARES), 7, 1001) for seed in seeds]
    assert given == [str(seed) for seed in range(7, 1008)]

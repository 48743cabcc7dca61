"""Faulty programs, their mended twins, and correct ones.

The rules work on NumPy, so they run on torch, which compiles nothing. The other configurations
take the programs that reach code of their own.
"""

import inspect

import pytest

from safelayers.checks.rules import STAGES
from safelayers.codes import CODES
from tests.programs import correct, correct_runs, correct_whole_runs, runs, twins, whole_runs
from tests.programs.parts import amounts, checked, mlp, stack
from tests.support import EVERYWHERE, keras
from tests.tf32 import tf32

RULES = [rule for rules in STAGES.values() for rule in rules]
FAULTY, CORRECT = (twins, runs, whole_runs), (correct, correct_runs, correct_whole_runs)
COMPILED = {
    "jax": (
        "batch_size__constant lost_mask__convolution mixed_precision no_gradient__stopped "
        "off_in_training__own_step random_inference__dropout "
        "distiller dropped_logits__softmax embedding_range__fractions linear_model__curve "
        "batch_averaged_metric__root stateful_in_order repeated_noise__seed "
        "untracked_weights__plain_object untracked_weights__in_the_loss "
        "several_steps_an_execution nonfinite_loss__log validation_classes__dataset_tf_data"
    ),
    "tensorflow": (
        "untracked_weights__of_the_framework "
        "bag_of_large_ids batch_size__constant guarded logits_mismatch__own_step "
        "stateful weighted_tf_data class_weight__generator shared_rows__reshuffled_tf_data "
        "weight_shape__sequence exploding_gradients__root_of_zero validation_crash__one_hot"
    ),
    "tf_keras": (
        "batch_size__constant first_loss__regulariser logits_mismatch__own_step mixed_precision "
        "random_inference__dropout several_inputs_and_outputs tagger_with_ignored_padding "
        "wrong_metric__regression class_weight__one_based class_weight__ids_of_steps "
        "ignored_weights__scalar_loss missing_monitor__short_name monitor_mode__stated "
        "spent_schedule__second_fit wrong_normalization__never_adapted "
        "stale_statistics__short_run validation_classes__held_out zero_targets__mape"
    ),
}


def programs(*modules):
    found = [(m, x) for m in modules for _, x in inspect.getmembers(m, inspect.isfunction)]
    return [x for m, x in found if x.__module__ == m.__name__ and not x.__name__.startswith("_")]


def shared_out(*modules):
    for program in programs(*modules):
        name = program.__name__
        others = [x for x, names in COMPILED.items() if EVERYWHERE or name in names.split()]
        xla = name.endswith("xla")
        marks = [pytest.mark.only(*(["jax", "tensorflow"] if xla else ["torch", *others]))]
        marks += [pytest.mark.needs_tensorflow] * name.endswith("tf_data")
        yield pytest.param(program, id=name, marks=marks)


def assert_clean(report):
    assert not report.findings, report
    assert not any(reason.startswith("it met") for reason in report.not_run.values()), report


@pytest.mark.parametrize("program", list(shared_out(*FAULTY)))
def test_a_fault_is_found_first_and_its_mended_twin_is_clean(program, monkeypatch):
    code = program.__name__.partition("__")[0]
    with monkeypatch.context() as patch:
        if not EVERYWHERE:  # later rules can only add later findings
            rules = RULES[: [rule.__name__ for rule in RULES].index(code) + 1]
            patch.setattr("safelayers.checks.STAGES", {"up to the fault": rules})
        report = checked(*program(bug=True))
    assert [f.code for f in report.findings[:1]] == [code], report
    assert report.findings[0].severity in CODES[code].severities
    assert_clean(checked(*program(bug=False)))


@pytest.mark.parametrize("program", list(shared_out(*CORRECT)))
def test_a_correct_program_has_no_finding(program):
    assert_clean(checked(*program()))


def test_every_rule_has_a_faulty_program():
    codes = {rule.__name__ for rule in RULES}
    assert codes == {program.__name__.partition("__")[0] for program in programs(*FAULTY)}


def test_each_name_that_is_shared_out_is_a_program():
    known = {program.__name__ for program in programs(*FAULTY, *CORRECT)}
    assert set(" ".join(COMPILED.values()).split()) <= known


@pytest.mark.only("torch")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_the_rounding_of_a_gpu_is_no_finding(policy, seed):
    keras.utils.set_random_seed(seed)
    keras.mixed_precision.set_global_policy(policy)
    x, y = amounts()
    with tf32():
        assert_clean(checked(mlp(x, 1, None, loss="mse"), x, y))


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "program",
    [x for x in programs(*FAULTY) if x.__name__.startswith(("batch_size", "linear", "reload"))],
)
def test_the_rounding_of_a_gpu_hides_no_fault(program):
    with tf32():
        report = checked(*program(bug=True))
    assert [f.code for f in report.findings[:1]] == [program.__name__.partition("__")[0]], report


@pytest.mark.only("torch")
def test_large_statistics_do_not_pass_a_fault_off_as_rounding():
    x, y = amounts()
    by_size = keras.layers.Lambda(lambda x: x * (1 + 0.5 / x.shape[0]), lambda shape: shape)
    scaling = keras.layers.Normalization()
    scaling.adapt(x + 2000)
    model = stack(x, scaling, by_size, keras.layers.Dense(1), loss="mse")
    assert "batch_size" in [f.code for f in checked(model, x + 2000, y).findings]

"""Faulty programs, their mended twins, and correct ones.

All of them run on torch, which compiles nothing. Each other configuration takes its own share.
"""

import inspect

import pytest

from safelayers import check
from safelayers.checks.rules import STAGES
from tests.programs import correct, twins

SHARERS = ["jax", "tensorflow", "tf_keras"]
ONE_IN = 6


def programs(module):
    found = inspect.getmembers(module, inspect.isfunction)
    return [function for _, function in found if function.__module__ == module.__name__]


def shared_out(module):
    for index, program in enumerate(programs(module)):
        name = program.__name__
        runners = ["torch", *SHARERS[index % ONE_IN :][:1]]
        marks = [pytest.mark.only(*(SHARERS[:2] if name.endswith("xla") else runners))]
        marks += [pytest.mark.needs_tensorflow] * name.endswith("tf_data")
        yield pytest.param(program, id=name, marks=marks)


def assert_clean(report):
    assert not report.findings, report
    assert not any(reason.startswith("it met") for reason in report.not_run.values()), report


@pytest.mark.parametrize("program", list(shared_out(twins)))
def test_a_fault_is_found_first_and_its_mended_twin_is_clean(program):
    report = check(*program(bug=True), verbose=False)
    assert [f.code for f in report.findings[:1]] == [program.__name__.partition("__")[0]], report
    assert_clean(check(*program(bug=False), verbose=False))


@pytest.mark.parametrize("program", list(shared_out(correct)))
def test_a_correct_program_has_no_finding(program):
    assert_clean(check(*program(), verbose=False))


def test_every_rule_has_a_faulty_program():
    codes = {rule.__name__ for rules in STAGES.values() for rule in rules}
    assert codes == {program.__name__.partition("__")[0] for program in programs(twins)}

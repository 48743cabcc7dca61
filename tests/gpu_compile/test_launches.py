"""The budgets of kernel launches on an H100. They are counts, so they do not vary with the load."""

import pytest

from tests.support import CONFIGURATION

if CONFIGURATION == "jax":
    from benchmarks import launches

pytestmark = pytest.mark.only("jax")


def test_the_ctc_loss():
    costs = launches.ctc_loss()
    assert costs["ours"].launches <= 400
    assert costs["ours"].scratch_mb <= costs["optax"].scratch_mb


def test_the_error_rate_and_the_beam_search():
    assert launches.error_rate()["ours"].launches <= 300
    assert launches.beam_search()["ours"].launches <= 5000


@pytest.mark.parametrize(
    ("case", "ratio"),
    [
        ("dense_step", 1.10),
        ("convnet_step", 1.10),
        ("transformer_step", 1.10),
        ("transformer_step_with_lion", 1.25),
    ],
)
def test_a_guarded_step(case, ratio):
    costs = getattr(launches, case)()
    assert costs["ours"].launches <= ratio * costs["Keras"].launches


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # by Keras's own MeanIoU
@pytest.mark.parametrize("case", ["precision", "iou"])
def test_counts_over_pixels_use_no_atomic_adds(case):
    assert " scatter(" not in getattr(launches, case)()["ours"].text


def test_the_scratch_memory_of_linear_crossentropy_does_not_grow_with_the_rows():
    few, many = (launches.linear_crossentropy(rows)["ours"] for rows in (8192, 32768))
    assert many.scratch_mb < 1.2 * few.scratch_mb < 8192 * 32000 * 4 / 1e6 / 2

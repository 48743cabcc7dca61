"""The rules, causes before symptoms. A rule's name is the code of its findings.

A rule yields findings, or raises `NotRun`. One that yields nothing has passed.
"""

from collections.abc import Callable, Iterator

from safelayers.checks.report import Finding
from safelayers.checks.rules import (
    dependence,
    endings,
    inputs,
    labelling,
    learning,
    masking,
    weights,
)
from safelayers.checks.subject import Subject

Rule = Callable[[Subject], Iterator[Finding]]

STAGES: dict[str, list[Rule]] = {
    "reading the data": [
        inputs.unknown_rank,
        inputs.unbatched_data,
        inputs.unreadable_data,
        inputs.sorted_labels,
        inputs.repeated_augmentation,
        inputs.recompilation,
    ],
    "running the model": [
        inputs.nonfinite_data,
        inputs.embedding_range,
        inputs.input_scale,
        dependence.moved_axes,
    ],
    "comparing head, loss and labels": [
        endings.single_softmax_unit,
        endings.double_activation,
        endings.logits_mismatch,
        endings.wrong_head,
        labelling.label_form,
        labelling.label_range,
        labelling.unreachable_targets,
        labelling.regression_on_classes,
        labelling.broadcast,
        labelling.ctc_targets,
        endings.refused_by_loss,
        endings.inverted_loss,
        endings.wrong_metric,
    ],
    "varying flags, padding and batch": [
        dependence.off_in_training,
        dependence.random_inference,
        masking.unused_mask,
        masking.lost_mask,
        dependence.mixed_samples,
        dependence.batch_size,
        learning.crash,
    ],
    "training a few steps": [
        learning.nonfinite_loss,
        weights.dead_units,
        weights.no_gradient,
        weights.vanishing_gradients,
        weights.exploding_gradients,
        learning.first_loss,
        learning.learning_rate,
        learning.cannot_fit,
    ],
    "saving and reloading": [dependence.reload],
}

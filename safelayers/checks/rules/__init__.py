"""The rules, causes before symptoms. A rule's name is the code of its findings.

A rule yields findings, or raises `NotRun`. One that yields nothing has passed.
"""

from collections.abc import Callable, Iterator

from safelayers.checks.report import Finding
from safelayers.checks.rules import data, dependence, heads, labels, learning, padding, weights
from safelayers.checks.subject import Subject

Rule = Callable[[Subject], Iterator[Finding]]

STAGES: dict[str, list[Rule]] = {
    "reading the data": [
        data.unknown_rank,
        data.unbatched_data,
        data.unreadable_data,
        data.sorted_labels,
        data.repeated_augmentation,
        data.recompilation,
    ],
    "running the model": [
        data.nonfinite_data,
        data.embedding_range,
        data.input_scale,
        dependence.moved_axes,
    ],
    "comparing head, loss and labels": [
        heads.single_softmax_unit,
        heads.double_activation,
        heads.logits_mismatch,
        heads.wrong_head,
        labels.label_form,
        labels.label_range,
        labels.unreachable_targets,
        labels.regression_on_classes,
        labels.broadcast,
        labels.ctc_targets,
        heads.refused_by_loss,
        heads.inverted_loss,
        heads.wrong_metric,
    ],
    "varying flags, padding and batch": [
        dependence.off_in_training,
        dependence.random_inference,
        padding.unused_mask,
        padding.lost_mask,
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

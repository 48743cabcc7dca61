"""The rules: cheap before dear, and causes before symptoms.

A rule's name is the code of its findings. It yields findings, or raises `NotRun`. One that yields
nothing has passed.
"""

from collections.abc import Callable, Iterator

from safelayers.checks.report import Finding
from safelayers.checks.rules import (
    dependence,
    dropping,
    endings,
    inputs,
    labelling,
    leaks,
    learning,
    length,
    linearity,
    masking,
    relus,
    scoring,
    validation,
    weighing,
    weights,
)
from safelayers.checks.subject import Subject

Rule = Callable[[Subject], Iterator[Finding]]

STAGES: dict[str, list[Rule]] = {
    "reading the data": [
        inputs.unknown_rank,
        inputs.unbatched_data,
        inputs.unreadable_data,
        validation.unreadable_validation,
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
        scoring.zero_targets,
        labelling.regression_on_classes,
        labelling.broadcast,
        labelling.ctc_targets,
        weighing.class_weight,
        endings.refused_by_loss,
        scoring.inverted_loss,
    ],
    "comparing training and validation": [
        validation.validation_classes,
        validation.validation_inputs,
        leaks.leaked_label,
        leaks.shared_rows,
    ],
    "looking at the layers": [
        relus.dead_units,
        dropping.dropped_logits,
        linearity.linear_model,
        length.stale_statistics,
        masking.unused_mask,
        masking.lost_mask,
    ],
    "making a step": [
        scoring.wrong_metric,
        dependence.off_in_training,
        dependence.random_inference,
        dependence.mixed_samples,
        dependence.batch_size,
        learning.crash,
        learning.nonfinite_loss,
        weights.no_gradient,
        weights.vanishing_gradients,
        weights.exploding_gradients,
        learning.first_loss,
        validation.validation_crash,
    ],
    "training a few steps": [learning.learning_rate, learning.cannot_fit],
    "saving and reloading": [dependence.reload],
    "trying the run": [length.slow_run],
}

"""This module lists the rules in their order: cheap ones first, and causes before symptoms.

A rule's name is the code of its findings, unless one repeats a refusal and keeps that one's code.
A rule yields findings, or raises `NotRun`. One that yields nothing has passed. It calls the user's
program through its `CheckContext`, or inside a `user_code()` block, and catches only
`UserCodeError`.
"""

from collections.abc import Callable, Iterator

from safelayers.checks.check_context import CheckContext
from safelayers.checks.report import Finding
from safelayers.checks.rules import (
    class_weights,
    convergence,
    data_leakage,
    dead_relus,
    fit_plan,
    gradient_flow,
    input_data,
    invariance,
    label_validity,
    linearity,
    loss_laws,
    losses_and_metrics,
    masking,
    output_activation,
    output_dropout,
    pretrained,
    rate_schedule,
    run_length,
    sequence_leakage,
    untracked_state,
    validation,
)

Rule = Callable[[CheckContext], Iterator[Finding]]

# A stage's name is shown as progress once its work is done.
STAGES: dict[str, list[Rule]] = {
    "read the data": [
        input_data.unknown_rank,
        input_data.unbatched_data,
        input_data.unreadable_data,
        validation.unreadable_validation,
        input_data.sorted_labels,
        input_data.repeated_augmentation,
        input_data.recompilation,
    ],
    "read the arguments of fit": [
        fit_plan.data_runs_out,
        fit_plan.shuffled_state,
        fit_plan.monitor_mode,
        fit_plan.spent_schedule,
        rate_schedule.restarted_schedule,
        rate_schedule.schedule_length,
    ],
    "ran the model": [
        input_data.nonfinite_data,
        input_data.embedding_range,
        pretrained.double_rescaling,
        pretrained.wrong_normalization,
        pretrained.pretrained_inputs,
        input_data.input_scale,
        invariance.moved_axes,
    ],
    "compared head, loss and labels": [
        output_activation.single_softmax_unit,
        output_activation.double_activation,
        output_activation.logits_mismatch,
        output_activation.wrong_head,
        label_validity.label_form,
        label_validity.label_range,
        label_validity.unreachable_targets,
        losses_and_metrics.zero_targets,
        label_validity.regression_on_classes,
        label_validity.broadcast,
        loss_laws.unused_loss,
        loss_laws.weight_shape,
        loss_laws.ignored_weights,
        loss_laws.scored_padding,
        label_validity.ctc_targets,
        class_weights.class_weight,
        output_activation.refused_by_loss,
        losses_and_metrics.inverted_loss,
    ],
    "compared training and validation": [
        validation.validation_classes,
        validation.validation_inputs,
        data_leakage.leaked_label,
        data_leakage.shared_rows,
        sequence_leakage.overlapping_windows,
    ],
    "looked at the layers": [
        dead_relus.dead_units,
        output_dropout.dropped_logits,
        linearity.linear_model,
        pretrained.unfrozen_batch_norm,
        run_length.stale_statistics,
        masking.unused_mask,
        masking.lost_mask,
        sequence_leakage.future_leak,
        fit_plan.stale_value,
    ],
    "made a step": [
        losses_and_metrics.wrong_metric,
        loss_laws.batch_averaged_metric,
        invariance.off_in_training,
        invariance.random_inference,
        invariance.mixed_samples,
        invariance.batch_size,
        convergence.crash,
        convergence.nonfinite_loss,
        untracked_state.repeated_noise,
        untracked_state.untracked_weights,
        gradient_flow.no_gradient,
        gradient_flow.vanishing_gradients,
        gradient_flow.exploding_gradients,
        convergence.first_loss,
        validation.validation_crash,
        fit_plan.missing_monitor,
    ],
    "trained a few steps": [convergence.learning_rate, convergence.cannot_fit],
    "saved and reloaded": [invariance.reload],
    "tried the run": [run_length.slow_run],
}

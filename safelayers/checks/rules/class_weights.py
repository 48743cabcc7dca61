"""This rule finds a `class_weight` that `fit` refuses, or applies to other rows than were meant."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import slicing
from safelayers.checks.check_context import CheckContext
from safelayers.checks.finding_text import cause_and_fix, summarize_error
from safelayers.checks.report import Finding, error
from safelayers.checks.scored_output import CROSSENTROPIES
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.errors import SafeLayersError
from safelayers.frameworks import check_support
from safelayers.models import fit_arguments

_IN_THE_LOSS = "Give it to the loss instead: AutoCrossentropy(class_weight=...)"


def class_weight(context: CheckContext) -> Iterator[Finding]:
    given, batch = context.config.class_weight, context.batch
    if given is None or (isinstance(given, dict) and not given):
        return
    try:
        if len(slicing.leaves(batch.y)) > 1:
            raise SafeLayersError(fit_arguments.ONE_OUTPUT_ONLY, "class_weight")
        if (table := context.config.class_weights()) is None:
            raise SafeLayersError(
                f"class_weight is {given!r:.80}, but fit takes a dict from class ids to numbers. "
                "Number the classes: class_weight=dict(enumerate(weights))",
                "class_weight",
            )
        fit_arguments.check_class_weight(context.model, given)
    except SafeLayersError as refusal:
        yield error(*cause_and_fix(refusal))
        return
    try:
        with user_code():
            check_support.apply_class_weight(given, batch, context.source.x)
    except UserCodeError as stopped:
        failure = stopped.failure
        yield error(
            f"fit refuses class_weight for this data. {summarize_error(failure)}", _IN_THE_LOSS
        )
        return
    for scored in context.scored_outputs:
        is_rows = scored.labels.ndim > 1 and scored.labels.shape[-1] > 1
        classes, ignored = max(scored.units, 2), scored.spec.ignore_class
        odd = [key for key in table if not 0 <= key < classes and key != ignored]
        if is_rows and (
            scored.spec.has_ids
            or not np.allclose(scored.real_labels.sum(axis=-1).max(), 1, atol=0.01)
        ):
            yield error(
                f"fit takes the largest of each row of labels for its class, but those of the "
                f"{scored.name} are not one-hot, so class_weight would weigh the wrong samples.",
                _IN_THE_LOSS,
            )
        elif scored.family in CROSSENTROPIES and odd and not set(range(classes)) <= set(table):
            yield error(
                f"class_weight has the key {odd[0]}, but the classes of the {scored.name} run "
                f"from 0 to {classes - 1}. That weight is never used, and another class gets none.",
                "Key it by the class ids: class_weight=dict(enumerate(weights))",
            )

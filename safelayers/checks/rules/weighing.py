"""A `class_weight` that `fit` refuses, or applies to other rows than were meant."""

from collections.abc import Iterator

import numpy as np

from safelayers.checks import slicing
from safelayers.checks.report import Finding, error
from safelayers.checks.scored import CROSSENTROPIES
from safelayers.checks.subject import Subject
from safelayers.checks.user_code import UserCodeError, user_code
from safelayers.checks.wording import cause_and_fix, gist
from safelayers.errors import SafeLayersError
from safelayers.frameworks import check_support
from safelayers.models import fit_arguments

_IN_THE_LOSS = "Give it to the loss instead: AutoCrossentropy(class_weight=...)"


def class_weight(subject: Subject) -> Iterator[Finding]:
    given, batch = subject.plan.class_weight, subject.batch
    if given is None or (isinstance(given, dict) and not given):
        return
    try:
        if len(slicing.leaves(batch.y)) > 1:
            raise SafeLayersError(fit_arguments.ONE_OUTPUT_ONLY)
        if (table := subject.plan.class_weights()) is None:
            raise SafeLayersError(
                f"class_weight is {given!r:.80}, but fit takes a dict from class ids to numbers. "
                "Number the classes: class_weight=dict(enumerate(weights))"
            )
        fit_arguments.check_class_weight(subject.model, given)
    except SafeLayersError as refusal:
        yield error(*cause_and_fix(refusal))
        return
    try:
        with user_code():
            check_support.apply_class_weight(given, batch, subject.source.x)
    except UserCodeError as stopped:
        failure = stopped.failure
        yield error(f"fit refuses class_weight for this data. {gist(failure)}", _IN_THE_LOSS)
        return
    for t in subject.targets:
        is_rows = t.labels.ndim > 1 and t.labels.shape[-1] > 1
        classes, void = max(t.units, 2), t.spec.ignore_class
        odd = [key for key in table if not 0 <= key < classes and key != void]
        if is_rows and (
            t.spec.has_ids or not np.allclose(t.real_labels.sum(axis=-1).max(), 1, atol=0.01)
        ):
            yield error(
                f"fit takes the largest of each row of labels for its class, but those of the "
                f"{t.name} are not one-hot, so class_weight would weigh the wrong samples.",
                _IN_THE_LOSS,
            )
        elif t.family in CROSSENTROPIES and odd and not set(range(classes)) <= set(table):
            yield error(
                f"class_weight has the key {odd[0]}, but the classes of the {t.name} run from 0 "
                f"to {classes - 1}. That weight is never used, and another class gets none.",
                "Key it by the class ids: class_weight=dict(enumerate(weights))",
            )

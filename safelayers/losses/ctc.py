"""This module offers CTC as a Keras loss."""

from typing import Any

from safelayers.ctc.frames import integer, read_frames, row_weights
from safelayers.ctc.loss import check_infeasible, read_targets, row_losses
from safelayers.frameworks import ops, register
from safelayers.losses.base import SafeLoss, Terms
from safelayers.reading.output_logits import check_from_logits


@register
class CTCLoss(SafeLoss):
    """The mean `ctc_loss` of `(B, L)` labels and a `(B, T, C)` output, whose mask tells its frames.

    Args:
        blank: The blank's class. -1 is the last one, which frees label 0.
        infeasible: A sample with too few frames for its label is a fault (`"raise"`), or is left
            out of the mean and the gradient (`"skip"`).
        from_logits: Whether the output is logits. By default that is read from the model.
        reduction: As in Keras. A row with neither frames nor labels is padding, and is not counted.
        dtype: The dtype of the result. The maths runs in float32, or in float64 if this is.

    Examples:
        >>> logits = 5.0 * np.eye(4)[[[0, 3, 1, 3]]]
        >>> round(float(CTCLoss(blank=-1)([[0, 1]], logits)), 4)
        0.0598
    """

    takes_transcripts = True

    def __init__(
        self,
        blank: int = 0,
        infeasible: str = "raise",
        from_logits: bool | None = None,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = "ctc_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.blank = integer(blank, "blank", "CTCLoss")
        self.infeasible = check_infeasible(infeasible, "CTCLoss")
        self.from_logits = check_from_logits(from_logits, "CTCLoss")

    def terms(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Terms:
        frames = read_frames(y_pred, self.blank, None, self.from_logits, "CTCLoss")
        if (logits := self.widened(frames.logits)) is not frames.logits:
            frames = frames._replace(logits=logits, undecided=None)
        weights, bad_weights = row_weights(sample_weight, frames.real, "CTCLoss")
        wanted = None if weights is None else weights != 0
        targets = read_targets(y_true, frames, None, self.infeasible, wanted, "CTCLoss")
        counted = targets.fits & ops.any(frames.real, axis=1)
        return Terms(row_losses(frames, targets), counted, weights, targets.fault | bad_weights)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "blank": self.blank,
            "infeasible": self.infeasible,
            "from_logits": self.from_logits,
        }

"""This module works out the error rates of a CTC model inside the compiled step."""

from typing import Any

from safelayers.ctc.decoding import check_separator, separator_id
from safelayers.ctc.edit_distance import greedy_edits
from safelayers.ctc.frames import integer, read_frames, row_weights
from safelayers.ctc.transcripts import PAD, read_labels
from safelayers.errors import SafeLayersError
from safelayers.frameworks import native, ops, register, restore_weights_on_error, to_tensor
from safelayers.frameworks.base_classes import LowerIsBetter, refuse_other_generation
from safelayers.guarding import faults
from safelayers.losses.ctc import CTCLoss
from safelayers.metrics.ratio import Ratio
from safelayers.reading.output_logits import check_from_logits
from safelayers.reading.outputs import beside


class _ErrorRate(LowerIsBetter, Ratio):
    counts_words = False

    def __init__(self, blank: int, separator: Any, from_logits: bool | None, name: str) -> None:
        super().__init__(name, ("edits", "length"))
        owner = type(self).__name__
        self.blank = integer(blank, "blank", owner)
        is_needed = self.counts_words or separator is not None
        self.separator = check_separator(separator, owner) if is_needed else None
        self.from_logits = check_from_logits(from_logits, owner)

    @restore_weights_on_error()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        refuse_other_generation(self)
        owner = type(self).__name__
        logits, real, blank, fault, _ = read_frames(
            y_pred, self.blank, None, self.from_logits, owner, order_only=True
        )
        loss, excuse = beside(y_pred)
        if isinstance(loss, CTCLoss) and loss.blank % logits.shape[-1] != blank:
            raise SafeLayersError(
                f"{owner} has blank={self.blank}, but this output's CTCLoss has "
                f"blank={loss.blank}. Pass blank={loss.blank} to the metric too.",
                "wrong_metric",
            )
        weights, bad_weights = row_weights(sample_weight, real, owner)
        # A sample that the loss gives no weight may hold any label.
        excuse = weights if excuse is None else row_weights(excuse, real, owner)[0]
        labels = read_labels(
            y_true, logits, blank, None, None if excuse is None else excuse != 0, owner
        )
        logits = ops.stop_gradient(logits)
        counts = greedy_edits(
            native.pad_for_reuse(logits, 1, 0),
            native.pad_for_reuse(real, 1, False),
            native.pad_for_reuse(to_tensor(labels.ids), 1, PAD),
            blank=blank,
            separator=separator_id(self.separator, logits.shape[-1], blank, owner),
            by_word=self.counts_words,
        )
        scale = ops.cast(labels.sound, "float32")
        if weights is not None:
            scale = scale * ops.cast(weights, "float32")
        edits, length = (ops.sum(scale * ops.cast(x, "float32")) for x in counts)
        unreadable = ops.any(ops.isnan(logits) & (real & (scale != 0)[:, None])[..., None])
        self.add(faults.poison(edits, fault | bad_weights | labels.fault | unreadable), length)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "blank": self.blank,
            "from_logits": self.from_logits,
            "separator": self.separator,
        }


@register
class CharacterErrorRate(_ErrorRate):
    """All edits between the greedy readings and the labels, over the length of all labels.

    It takes what `CTCLoss` takes: `(B, L)` labels and a `(B, T, C)` output with its mask. An edit
    inserts, deletes or replaces one symbol, so the rate can exceed 1. It counts exactly, whatever
    `dtype` is.

    Args:
        blank: The blank's class, as in `CTCLoss`.
        from_logits: Whether the output is logits. By default that is read from the model.
        separator: The class of the space. Those at either end are then stripped from readings and
            labels, as jiwer does. A pretrained model often ends each reading with one.

    Examples:
        >>> logits = 5.0 * np.eye(4)[[[1, 0, 2, 2, 0, 1]]]
        >>> float(CharacterErrorRate()([[1, 2, 3, 1]], logits))
        0.25
    """

    def __init__(
        self,
        blank: int = 0,
        from_logits: bool | None = None,
        name: str = "character_error_rate",
        dtype: Any = None,
        separator: int | None = None,
    ) -> None:
        super().__init__(blank, separator, from_logits, name)


@register
class WordErrorRate(_ErrorRate):
    """`CharacterErrorRate` for words: runs of labels between those of class `separator`.

    Separators at either end, or next to each other, make no empty words.

    Examples:
        >>> alphabet = Alphabet("ab ")
        >>> logits = 5.0 * np.eye(4)[alphabet.encode(["ab ba"])]
        >>> float(WordErrorRate(alphabet.index(" "))(alphabet.encode(["ab b"]), logits))
        0.5
    """

    counts_words = True

    def __init__(
        self,
        separator: int,
        blank: int = 0,
        from_logits: bool | None = None,
        name: str = "word_error_rate",
        dtype: Any = None,
    ) -> None:
        super().__init__(blank, separator, from_logits, name)

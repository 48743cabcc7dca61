"""This is the catalogue of codes. Each error, and each finding of `check`, has one of them."""

from typing import NamedTuple


class Code(NamedTuple):
    meaning: str
    # `Guard(allow=)` takes the code, since a competent user may mean what it stands for.
    can_be_allowed: bool


def _wrong(meaning: str) -> Code:
    return Code(meaning, False)


def _doubtful(meaning: str) -> Code:
    return Code(meaning, True)


CODES = {
    # Arguments and the environment
    "invalid_argument": _wrong("An argument has a type or a value that cannot be used."),
    "keras_version": _wrong("The backend or the generation of Keras is not one that will work."),
    "not_compiled": _wrong("The model is not compiled, or has no loss."),
    "shape_mismatch": _wrong("A layer or a function got a tensor whose shape it cannot use."),
    "too_large": _wrong("The job is past a stated limit of time or memory."),
    # Data
    "unknown_rank": _wrong("The elements of a dataset have no known rank."),
    "unbatched_data": _wrong("A dataset is not batched, or is batched twice."),
    "unreadable_data": _wrong("The data is empty, is uneven in length or shape, or fails to load."),
    "nonfinite_data": _wrong("NaN or inf in the data reaches the loss, a gradient or a metric."),
    "embedding_range": _wrong("An Embedding got a token id that it has no row for."),
    "length_range": _wrong("A sequence's length is negative, fractional or past its end."),
    "unsafe_augmentation": _wrong("An augmentation would part images from their labels."),
    "value_range": _doubtful("A colour layer's value_range does not suit the images."),
    "sorted_labels": _doubtful("The class seldom changes from one sample to the next."),
    "repeated_augmentation": _doubtful("Each epoch gets the same random draws."),
    "recompilation": _doubtful("Batches come in many shapes, and XLA compiles for each."),
    "input_scale": _doubtful("The inputs are far too large or too small for an untrained layer."),
    "moved_axes": _doubtful("A reshape stands where a transposition was meant."),
    "shuffled_predict": _doubtful("The predictions would come in an order that is not known."),
    "shuffled_state": _doubtful("A stateful RNN gets shuffled batches."),
    "data_runs_out": _doubtful("The data ends before an epoch or the run does."),
    "future_leak": _doubtful("A model that predicts the next step can see it."),
    # Pretrained models
    "pretrained_inputs": _doubtful("A trained BatchNormalization gets inputs of another scale."),
    "double_rescaling": _doubtful("A Rescaling layer gets pixels that are scaled already."),
    "wrong_normalization": _doubtful("A Normalization layer's statistics are not the data's."),
    "unfrozen_batch_norm": _doubtful("A trained BatchNormalization trains on small batches."),
    # Callbacks and schedules
    "missing_monitor": _doubtful("A callback monitors a value that is not logged."),
    "monitor_mode": _doubtful("A callback would take the worst epoch for the best."),
    "stale_value": _doubtful("A callback changes a value that the compiled step has kept."),
    "spent_schedule": _doubtful("Earlier training has left the learning rate at 0."),
    "schedule_length": _doubtful("A schedule ends early in the run, or never leaves its warm-up."),
    "restarted_schedule": _doubtful("A resumed run begins its schedule anew."),
    # Validation
    "unreadable_validation": _wrong("The validation data is empty, uneven or cannot be read."),
    "validation_crash": _wrong("The test step fails on the validation data, or gives NaN."),
    "validation_classes": _doubtful("A class lies only in training, or only in validation."),
    "validation_inputs": _doubtful("The validation data is prepared in another way."),
    "shared_rows": _doubtful("Rows of the validation data are training rows too."),
    "overlapping_windows": _doubtful("Validation windows overlap the training windows."),
    "leaked_label": _doubtful("An input gives the label away."),
    # The head, the loss and the labels
    "single_softmax_unit": _wrong("A softmax over one unit is always 1."),
    "unknown_head": _wrong("A loss cannot tell or recover the logits of an output."),
    "label_range": _wrong("A label is missing, or is no class of the output."),
    "ctc_targets": _wrong("A transcript is too long, holds the blank, or is out of range."),
    "weight_shape": _wrong("The sample weights do not line up with what is scored."),
    "unused_loss": _wrong("There are more losses than outputs, and Keras would drop the rest."),
    "refused_by_loss": _wrong("In `check`, one of our losses has refused a batch."),
    "double_activation": _doubtful("A softmax or a sigmoid is applied to another."),
    "logits_mismatch": _doubtful("Logits are taken for probabilities, or the reverse."),
    "wrong_head": _doubtful("The last activation, or its axis, does not suit the loss."),
    "dropped_logits": _doubtful("Dropout sets logits or a regression's outputs to 0."),
    "label_form": _doubtful("Labels are ids for rows, rows for ids, or rows that do not sum to 1."),
    "soft_label_range": _doubtful("A fractional label lies far outside [0, 1]."),
    "unreachable_targets": _doubtful("Targets lie outside what the last activation can give."),
    "zero_targets": _doubtful("A loss divides by targets, and some are 0."),
    "class_weight": _doubtful("class_weight would be applied twice, or to the wrong classes."),
    "regression_on_classes": _doubtful("A regression loss gets class ids."),
    "broadcast": _doubtful("Labels and predictions are broadcast against each other."),
    "ignored_weights": _doubtful("A loss or a metric does not weigh each row by its own weight."),
    "scored_padding": _doubtful("A loss or a metric scores masked steps, or a pipeline's padding."),
    "inverted_loss": _doubtful("A loss is higher for a perfect prediction than for a wrong one."),
    "double_penalty": _doubtful("A regulariser or an add_loss term would be added twice."),
    # Metrics
    "wrong_metric": _doubtful("A metric assumes what the head, the labels or the loss contradict."),
    "nonfinite_metric": _doubtful("A metric turns NaN, and stays so for the epoch."),
    "batch_averaged_metric": _doubtful("A metric is averaged over batches, and depends on them."),
    # The step
    "invalid_step": _wrong("compute_step or minimize is used in a way that cannot train."),
    "training_flag": _wrong("The training flag has no one meaning."),
    "stale_optimizer": _wrong("The trainable weights have changed since the optimizer was built."),
    "not_differentiable": _wrong("A derivative is asked of what has none."),
    "crash": _wrong("The training step raises."),
    "nonfinite_loss": _wrong("The loss, a gradient or an update is NaN or inf."),
    "off_in_training": _doubtful("Dropout or BatchNormalization never gets training=True."),
    "random_inference": _doubtful("Two predictions for one batch differ."),
    "repeated_noise": _doubtful("Each step gets the same random numbers."),
    "unused_mask": _doubtful("The data is padded, but not with the value that is masked."),
    "lost_mask": _doubtful("A mask is lost, and the padding then changes the result."),
    "mixed_samples": _doubtful("A prediction changes with the other samples of its batch."),
    "batch_size": _doubtful("A prediction changes, or the step fails, at another batch size."),
    "reload": _doubtful("The model is not the same after saving and loading."),
    # Learning
    "dead_units": _doubtful("Most units of a ReLU layer never fire."),
    "linear_model": _doubtful("Several layers compute no more than one linear layer."),
    "no_gradient": _doubtful("A trainable layer gets no gradient."),
    "untracked_weights": _doubtful("The step uses weights that the model does not train."),
    "vanishing_gradients": _doubtful("The first layer's gradient is tiny beside the others."),
    "exploding_gradients": _doubtful("A gradient is huge."),
    "first_loss": _doubtful("The first loss is far from that of chance."),
    "learning_rate": _doubtful("The learning rate is far too high or too low."),
    "cannot_fit": _doubtful("The model does not begin to fit one small batch."),
    "stale_statistics": _doubtful("A BatchNormalization's statistics will lag at the end."),
    "slow_run": _doubtful("The model learns next to nothing in the planned steps."),
}

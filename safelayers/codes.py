"""This is the catalogue of codes. Each error, and each finding of `check`, has one of them.

The manual's page of codes is generated from it, so the texts are Markdown.
"""

from typing import NamedTuple


class Code(NamedTuple):
    symptom: str
    fix: str
    # `Guard(allow=)` takes the code, since a competent user may mean what it stands for.
    can_be_allowed: bool
    # The rule of this name in `check` may give these. There are none if it has no such rule.
    severities: tuple[str, ...] = ()


_ERROR, _WARNING, _EITHER = ("error",), ("warning",), ("error", "warning")

BY_TOPIC = {
    "Arguments and the environment": {
        "invalid_argument": Code(
            "An argument has a type or a value that cannot be used.",
            "Pass what the message names.",
            can_be_allowed=False,
        ),
        "keras_version": Code(
            "The backend is not supported, or a part was made for the other generation of Keras.",
            "Set `KERAS_BACKEND` and `TF_USE_LEGACY_KERAS` before the first import.",
            can_be_allowed=False,
        ),
        "not_compiled": Code(
            "The model is not compiled, or has no loss.",
            "Call `compile` with a loss.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "shape_mismatch": Code(
            "A layer or a function got a tensor whose shape it cannot use.",
            "Give it the shape that the message names.",
            can_be_allowed=False,
        ),
        "too_large": Code(
            "The job is past a stated limit of time or memory.",
            "Split the job, or use the other way that the message names.",
            can_be_allowed=False,
        ),
    },
    "Data": {
        "unknown_rank": Code(
            "The elements of a dataset have no known rank, as after `tf.numpy_function`.",
            "Use `py_map`, or call `tf.ensure_shape` in the map.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "unbatched_data": Code(
            "A dataset is not batched, or is batched twice.",
            "Call `batch` once, or build the dataset with `pipeline`.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "unreadable_data": Code(
            "The data is empty, its parts differ in length or shape, or a sample fails to load.",
            "Mend the part or the sample that the message names.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "nonfinite_data": Code(
            "NaN or inf in the data reaches the loss, a gradient or a metric.",
            "Fill or drop those rows. In a guarded model, you may instead give a missing target "
            "a weight of 0.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "embedding_range": Code(
            "An `Embedding` got a token id that it has no row for. Or it got fractions, which it "
            "cuts to a few ids.",
            "Set `input_dim` above the largest id, and do not scale token ids.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "length_range": Code(
            "A sequence's length is negative, fractional or past its end.",
            "Count the real steps of the tensor that the length describes, after any stride.",
            can_be_allowed=False,
        ),
        "unsafe_augmentation": Code(
            "An augmentation would change images but not their labels, masks or boxes. Or "
            "`Augment` got a layer that it cannot run, or has no label for pixels from outside "
            "the frame.",
            "Name the masks and boxes in `Augment`. Put `MixUp` and `CutMix` in `pipeline`. Put "
            "`Rescaling` in the model, and give `mask_fill` for a constant fill.",
            can_be_allowed=False,
        ),
        "value_range": Code(
            "A colour layer's `value_range` does not suit the images, so they turn black or white.",
            "Give the layer the range that the images have. Only a layer inside a model can be "
            "allowed.",
            can_be_allowed=True,
        ),
        "sorted_labels": Code(
            "The class seldom changes from one sample to the next, in a dataset or under "
            "`shuffle=False`.",
            "Shuffle all the samples before you batch them.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "repeated_augmentation": Code(
            "Each epoch gets the same augmentation, as when a random `map` is cached. Or "
            "`augment` draws from NumPy or `random`, which tracing freezes.",
            "Augment after the cache, and draw anew in each epoch. `pipeline` does both. In "
            "`augment`, draw with `tf.random`.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "recompilation": Code(
            "Batches come in many shapes, and XLA compiles the step again for each.",
            "Pad to a few widths, as `pipeline(buckets=4)` does.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "input_scale": Code(
            "An untrained layer gets inputs above 50, or inputs that all lie below 0.01.",
            "Scale the inputs, for example with `Rescaling` or `Normalization`.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "moved_axes": Code(
            "A reshape stands where a transposition was meant, and scrambles the values.",
            "Move the axes with `Permute` first. If the order is meant, pass `check_axes=False` "
            "to `SafeReshape` or `reshape`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "shuffled_predict": Code(
            "`predict` got data that reshuffles, so its rows would not match your labels.",
            "Predict on data that keeps its order, such as `pipeline(training=False)`.",
            can_be_allowed=True,
        ),
        "shuffled_state": Code(
            "A stateful RNN gets shuffled batches, so its state belongs to other samples.",
            "Pass `shuffle=False` to `fit`. Do not shuffle a dataset or a loader either.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "data_runs_out": Code(
            "A generator, or `steps_per_epoch`, leaves an epoch or a validation short of batches.",
            "Leave `steps_per_epoch` out, or let the generator loop for ever.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "future_leak": Code(
            "The labels are the inputs shifted by a step, and the model can see that later step. "
            "Its loss falls to 0, but it cannot generate.",
            "Use causal attention or causal convolutions, and no bidirectional RNN.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
    },
    "Pretrained models": {
        "pretrained_inputs": Code(
            "A trained, frozen `BatchNormalization` gets inputs of another scale than it has "
            "learnt. The features are poor.",
            "Prepare the inputs as in pretraining, and only once.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "double_rescaling": Code(
            "A `Rescaling` layer for pixels gets values that are scaled already.",
            "Give the model pixels from 0 to 255.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "wrong_normalization": Code(
            "A `Normalization` layer was never adapted, ignores its weights, or gets data of "
            "another scale.",
            "If it was never adapted, call `adapt` on the training inputs. After `set_weights`, "
            "call its `finalize_state()`. Otherwise give it inputs of the scale that it was made "
            "for.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "unfrozen_batch_norm": Code(
            "A trained `BatchNormalization` is unfrozen at a batch size of 8 or less. The model "
            "gets worse.",
            "Keep those layers frozen, and compile again.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
    },
    "Callbacks and schedules": {
        "missing_monitor": Code(
            "A callback monitors a key that is not logged, so it never stops, or it saves every "
            "model.",
            "Monitor the key that the message names.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "monitor_mode": Code(
            "A callback's `mode` would take the worst epoch for the best.",
            "Pass the other `mode`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "stale_value": Code(
            "A callback sets a Python value, but the compiled step has kept the old one. Or it "
            "freezes or unfreezes a layer during `fit`.",
            "Hold the value in a weight that is not trainable, and call `assign`. Change "
            "`trainable` between two calls of `fit`, and compile again.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "spent_schedule": Code(
            "Earlier training has left the schedule's learning rate at 0 for good.",
            "Compile again with a new optimizer.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "schedule_length": Code(
            "The learning rate falls to a thousandth in the first half of the run, ends its "
            "decay in the first epoch, or never leaves its warm-up.",
            "Count the schedule in steps: the epochs times the batches in an epoch.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "restarted_schedule": Code(
            "`initial_epoch` is set, but a schedule for the whole run begins again at step 0.",
            "Resume from a whole model with `keras.models.load_model`.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
    },
    "Validation": {
        "unreadable_validation": Code(
            "The validation data is empty, differs in length, or raises. Or `validation_split` "
            "was given with a dataset.",
            "Pass `validation_data` in the same form as the training data.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "validation_crash": Code(
            "The test step fails on the validation data, gives NaN, or has no loss.",
            "Prepare the validation data as you prepare the training data. If you wrote a "
            "`train_step`, write a `test_step` too.",
            can_be_allowed=False,
            severities=_EITHER,
        ),
        "validation_classes": Code(
            "A class lies only in training or only in validation, and not by chance. It is an "
            "error if `validation_split` cuts sorted rows.",
            "Shuffle before you split, or use `split(stratify=labels)`.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "validation_inputs": Code(
            "The validation inputs or regression targets have another scale, centre or order of "
            "channels than in training.",
            "Prepare both with the same code and the same statistics.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "shared_rows": Code(
            "More validation rows are also training rows than chance explains. The validation "
            "score is too good.",
            "Split once with `split`, before you shuffle or oversample.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "overlapping_windows": Code(
            "The rows are windows of one series, and over a quarter of the validation windows "
            "end inside a training window.",
            "Split the series by time, and then cut the windows.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "leaked_label": Code(
            "An input column has one value for each class. In a run with validation, it is also "
            "found if a column is the regression target, or the labels are the input tokens.",
            "Take that column out of the inputs, or shift the labels.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
    },
    "The head, the loss and the labels": {
        "single_softmax_unit": Code(
            "A softmax over one unit is always 1, so the model cannot learn.",
            "Use a sigmoid, or no activation.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "unknown_head": Code(
            "A loss cannot tell whether an output is logits or probabilities, or cannot recover "
            "its logits.",
            "Pass `from_logits`, or remove the last activation.",
            can_be_allowed=False,
        ),
        "label_range": Code(
            "A label is missing, or is no class of the output. Examples are ids that begin at 1, "
            "and a yes-or-no label of -1 or 2.",
            "Number the classes from 0, and give the model one output for each. For padding, "
            "pass `ignore_class`.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "ctc_targets": Code(
            "A transcript needs more frames than there are, holds the blank, or has a label out "
            "of range. Or a text has a symbol that the alphabet lacks.",
            "Let the model put out more frames, and make the labels with `Alphabet`. Add an "
            "unknown symbol to the alphabet, or take it out of the text.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "weight_shape": Code(
            "The sample weights do not line up with what a loss or a metric scores.",
            "Give one weight for each value that is scored.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "unused_loss": Code(
            "There are more losses than outputs, and Keras would drop the rest.",
            "Add the losses up in one function.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "refused_by_loss": Code(
            "During `check`, `AutoCrossentropy` or `CTCLoss` has refused a batch.",
            "Follow the loss's own message, which the finding quotes.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "double_activation": Code(
            "A softmax or a sigmoid is applied to another. The loss never gets near 0.",
            "Remove one of the two.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "logits_mismatch": Code(
            "A loss or a metric takes logits for probabilities, or the reverse.",
            "Use `AutoCrossentropy()`, or set `from_logits` to suit the last layer.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "wrong_head": Code(
            "The last activation does not suit the loss. It may be a ReLU on logits, Dropout on "
            "probabilities, a softmax over the wrong axis, a sigmoid for a softmax or the "
            "reverse, or either before a hinge loss.",
            "End the model in a layer with no activation, and use `AutoCrossentropy()`.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "dropped_logits": Code(
            "In training, Dropout sets logits or a regression's outputs to 0.",
            "Move the Dropout before the last layer.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "label_form": Code(
            "The labels are ids where one-hot rows are needed, or the reverse. Or they are rows "
            "that do not sum to 1.",
            "Use `AutoCrossentropy()`, which takes both forms. For several labels a sample, pass "
            '`task="multilabel"`.',
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "soft_label_range": Code(
            "A fractional yes-or-no label lies more than 0.3 outside [0, 1].",
            "Scale the labels into [0, 1], or use a regression loss.",
            can_be_allowed=True,
        ),
        "unreachable_targets": Code(
            "Targets lie outside the range of the last activation. Or they are negative, and the "
            "loss is Poisson or logarithmic. Or a softmax gets rows of targets that sum to more "
            "than 1.",
            "Remove the activation, or scale the targets. For several labels a sample, use a "
            "sigmoid.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "zero_targets": Code(
            'A loss such as `"mape"` divides by the targets, and some of them are 0.',
            'Use a loss that does not divide, such as `"mae"`.',
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "class_weight": Code(
            "`fit` would refuse `class_weight`, apply it twice, or apply it to other classes "
            "than were meant. Or one of its keys is no class.",
            "Pass it to the loss alone: `AutoCrossentropy(class_weight=...)`. Key it by the "
            "class ids.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "regression_on_classes": Code(
            "A regression loss gets labels that look like class ids: evenly spread integers from "
            "0.",
            "Give the model one output for each class, and use `AutoCrossentropy()`.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "broadcast": Code(
            "A loss or a metric broadcasts labels against predictions, so each prediction meets "
            "other rows' labels.",
            "Give the labels the output's shape, or begin the function with `align`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "ignored_weights": Code(
            "The sample weights differ, but a loss or a metric does not give each row its own.",
            "Return one value for each row, and not their mean.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "scored_padding": Code(
            "A loss or a metric scores masked steps, or the -1 with which `pipeline` pads labels.",
            "Return one value for each step, and give the model a mask or weights.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "inverted_loss": Code(
            "A hand-written loss is higher for a perfect prediction than for a shuffled one.",
            "Return the negative of the score, or one minus it.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "double_penalty": Code(
            "`compute_step` reads a layer's `losses`, which the model adds too.",
            "Read `self.losses`. The model then adds none.",
            can_be_allowed=True,
        ),
    },
    "Metrics": {
        "wrong_metric": Code(
            "A metric assumes what the head, the labels or the loss contradict. Or it divides by "
            "targets of 0, or scores a perfect prediction below its best.",
            "Use the metric that the message names, such as `AutoAUC()`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "nonfinite_metric": Code(
            "A metric turns NaN on one batch, and stays NaN for the epoch.",
            "Divide with `ops.divide_no_nan`, or use one of the metrics of safelayers.",
            can_be_allowed=True,
        ),
        "batch_averaged_metric": Code(
            "A metric such as a hand-written RMSE or F1 is averaged over batches, so the batch "
            "size changes it.",
            "Use `AutoRMSE`, `AutoR2` or `AutoF1`, or write a `Metric` that keeps totals.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
    },
    "The step": {
        "invalid_step": Code(
            "`compute_step` or `minimize` is used in a way that cannot train.",
            "Change the step as the message says.",
            can_be_allowed=False,
        ),
        "training_flag": Code(
            "The training flag is no bool, or a hand-written step passes it only some of the time.",
            "Pass `training=True` or `training=False` in each call.",
            can_be_allowed=False,
        ),
        "stale_optimizer": Code(
            "The set of trainable weights has changed since the optimizer was built.",
            "Compile again with a new optimizer.",
            can_be_allowed=False,
        ),
        "not_differentiable": Code(
            "A derivative is asked of something that has none, such as an integer input. Or the "
            "gradient of the CTC loss or of `linear_crossentropy` is differentiated again.",
            "Differentiate by a float tensor on which the result depends. That second derivative "
            "needs JAX.",
            can_be_allowed=False,
        ),
        "crash": Code(
            "The training step raises.",
            "Mend the error that the finding quotes.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "nonfinite_loss": Code(
            "The loss, a gradient or an update is NaN or inf, though the data is finite.",
            "Mend the layer or the term that the message names. To skip a rare batch, pass "
            "`Guard(max_skips=n)`.",
            can_be_allowed=False,
            severities=_ERROR,
        ),
        "off_in_training": Code(
            "Dropout, BatchNormalization or an augmentation layer never gets `training=True`.",
            "Pass the flag on, or use `SafeModel`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "random_inference": Code(
            "Two predictions for one batch differ.",
            "Do not pass `training=True` inside the model.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "repeated_noise": Code(
            "Each step gets the same random numbers. It draws with an integer seed in "
            "`keras.random`, or from NumPy or Python while it is traced.",
            "Draw from `keras.random` with a `SeedGenerator` that the model holds.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "unused_mask": Code(
            "The data is padded, but not with the value that is masked.",
            "Mask the value that pads the data, or use `SequenceMask` with the lengths.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "lost_mask": Code(
            "A layer drops the mask, and the padding then changes a prediction or the loss.",
            "Wrap that layer in `KeepMask`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "mixed_samples": Code(
            "A prediction changes with the other samples of its batch.",
            "Leave the batch axis out of reshapes, sums and softmaxes.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "batch_size": Code(
            "A prediction changes, or the step fails, at another batch size.",
            "Write no batch size into a shape. Use `flatten` or `SafeReshape`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "reload": Code(
            "Predictions differ after saving and loading, or loading fails despite a `get_config`.",
            "Return every argument of the constructor from `get_config`, and hold all state in "
            "weights.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
    },
    "Learning": {
        "dead_units": Code(
            "At least 90% of a ReLU layer never fires. Or a narrow ReLU that everything must "
            "pass is shut for many samples or has one unit. Or a ReLU output is 0 for most "
            "positive targets.",
            "Widen that layer, or use `leaky_relu` or no activation.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "linear_model": Code(
            "Several layers compute no more than one linear layer, though a curve would fit the "
            "data better.",
            "Give the hidden layers an activation.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "no_gradient": Code(
            "A trainable layer gets no gradient in 20 steps. Or no weight is trainable, or the "
            "step applies no gradient.",
            "Remove what cuts it off from the loss, such as `argmax` or `stop_gradient`, or "
            "freeze it. If nothing trains, unfreeze a layer, or apply the gradients in your "
            "`train_step`.",
            can_be_allowed=True,
            severities=_ERROR,
        ),
        "untracked_weights": Code(
            "A trainable variable or layer changes the result, but the model does not own it. It "
            "is neither trained nor saved.",
            "Make it an attribute of the model or of one of its layers.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "vanishing_gradients": Code(
            "The first layer's gradient is 10,000 times smaller than the largest.",
            "Use ReLUs, normalisation or residual connections.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "exploding_gradients": Code(
            "A gradient is huge, or is not finite while the loss is.",
            "Scale the inputs and the targets, or give the optimizer a `clipnorm`. If it is not "
            "finite, mend the layer or the term that the finding names, such as a `sqrt` at 0.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "first_loss": Code(
            "The first loss is far from that of chance, or is nearly all regularisers.",
            "Scale the inputs and the targets, or weaken the regularisers.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "learning_rate": Code(
            "Training diverges, and does not at a lower rate. Or the weights hardly move.",
            "Use the rate that the finding names.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "cannot_fit": Code(
            "The model does not begin to fit one small batch, at any learning rate or with Adam. "
            "It is an error if the output ignores the input, the loss does not move, or "
            "regularisers make up nearly all of it.",
            "Look for a layer that wipes out the input, a regulariser that is far too strong, or "
            "a loss that ignores the output.",
            can_be_allowed=True,
            severities=_EITHER,
        ),
        "stale_statistics": Code(
            "At the end of the run, a `BatchNormalization` still holds so much of its first "
            "statistics that inference is off.",
            "Lower its `momentum`, or train for more steps.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
        "slow_run": Code(
            "The model learns next to nothing from its inputs in the planned steps. A run of "
            "under 20 steps is judged as one of 200.",
            "Use the rate or the optimizer that the finding names, which was tried and did learn.",
            can_be_allowed=True,
            severities=_WARNING,
        ),
    },
}

CODES = {name: code for codes in BY_TOPIC.values() for name, code in codes.items()}

"""From a seed to one correct program, for the active configuration."""

import dataclasses

from tests.differential import heads, regression, variants
from tests.differential.bodies import PARTS, SOURCES
from tests.differential.callbacks import CALLBACKS
from tests.differential.dice import Dice
from tests.differential.objectives import OBJECTIVES
from tests.differential.optimizers import OPTIMIZERS, OPTIONS
from tests.differential.overrides import OVERRIDES
from tests.differential.program import Output, Program
from tests.differential.tasks import REGRESSIONS, TASKS
from tests.support import CONFIGURATION, keras

MODES = {
    "jax": {"xla": 12, "graph": 0.5, "eager": 0.5},
    "torch": {"graph": 8, "eager": 1},
}.get(CONFIGURATION, {"xla": 3, "graph": 3, "eager": 3})
STEPS_PER_EXECUTION = {1: 8, 2: 1, 3: 0.5}
if CONFIGURATION == "torch" and tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
    STEPS_PER_EXECUTION = [1]  # Keras 3.12 refuses more
STYLES = {
    "functional": 4,
    "sequential": 2,
    "nested": 1,
    "subclassed": 2,
    "subclassed_without_flag": 1,
    "subclassed_with_build": 1,
}
_ATTENTIONS = {"attention", "causal_attention"}


def _odds(table, allowed=lambda entry: True):
    return {name: entry.odds for name, entry in table.items() if allowed(entry)}


def generate(seed):
    dice = Dice(seed)
    safety = dice.pick("safety", {"safe_model": 6, "guard": 2, "parts_only": 2})
    style = dice.pick("style", STYLES | {"sequential": 0} if safety == "safe_model" else STYLES)
    mode = dice.pick("mode", MODES)
    policy = dice.pick("policy", {"float32": 8, "mixed_bfloat16": 1, "mixed_float16": 1})
    source = dice.pick("source", {"table": 3, "tokens": 2, "frames": 1.5, "pictures": 2})
    padding = None
    if SOURCES[source].kind == "steps":
        padding = dice.pick("padding", {None: 3, "trailing": 5, "leading": 1})

    def suits_model(objective):
        return safety == "safe_model" or not objective.with_compute_step

    objective = None
    if dice.chance("has objective", 0.35):
        objective = dice.pick("objective", _odds(OBJECTIVES, suits_model))
    penalised = bool(objective) and OBJECTIVES[objective].needs_penalty
    # The float64 reference of a penalty would run the body once more, and so move its state on.
    may_have_state = safety != "parts_only" and not objective
    may_have_state &= not style.startswith("subclassed")  # Keras cannot build such a state late.
    body, kind, mask = _body(dice, SOURCES[source].kind, padding, penalised, may_have_state)
    has_state = any(PARTS[name].stateful for name in body)
    if CONFIGURATION == "jax" and policy == "mixed_float16" and {*body} & _ATTENTIONS:
        policy = "mixed_bfloat16"  # JAX has no attention in float16 on a CPU
    several = not objective and style != "sequential" and dice.chance("several outputs", 0.2)
    outputs = tuple(
        _output(dice.about("output", index), kind, mask, policy, mode, objective)
        for index in range(1 + several)
    )
    if objective and OBJECTIVES[objective].reads_output and outputs[0].padded:
        objective = None
    # Keras cannot divide an embedding's sparse gradient by that factor.
    has_slices = source == "tokens" and CONFIGURATION == "tensorflow"
    options = [
        option
        for option in OPTIONS
        if not (option == "loss_scale_factor" and (policy == "mixed_float16" or has_slices))
    ]
    loop = dice.pick("loop", {"fit": 6, "two_epochs": 1, "validated": 2, "on_batch": 1})
    # On JAX, Keras 3.16 takes the rows of a single batch for steps.
    one_step = mode == "eager" or (loop == "on_batch" and CONFIGURATION == "jax")
    overrides = _overrides(dice, objective, outputs)
    if safety == "parts_only" and _leaves_no_history(overrides, mode):
        outputs = tuple(dataclasses.replace(each, states_from_logits=True) for each in outputs)
    return Program(
        seed=seed,
        safety=safety,
        style=style,
        source=source,
        padding=padding,
        body=body,
        outputs=outputs,
        outputs_by_name=several and dice.chance("by name", 0.5),
        objective=objective,
        overrides=overrides,
        frozen_critic=dice.chance("frozen critic", 0.7),
        policy=policy,
        optimizer=dice.pick("optimizer", dict.fromkeys(OPTIMIZERS, 1) | {"sgd": 5}),
        optimizer_option=dice.pick("option", dict.fromkeys(options, 1) | {None: 10}),
        mode=mode,
        steps_per_execution=dice.pick("steps", [1] if one_step else STEPS_PER_EXECUTION),
        loop=loop,
        callbacks=dice.pick("callbacks", {None: 3} | dict.fromkeys(CALLBACKS, 1)),
        # Each size of batch is compiled apart, so not every program has a short one.
        training_rows=12 if has_state else dice.pick("training rows", {12: 5, 11: 2, 10: 1, 9: 1}),
        test_rows=8 if has_state else dice.pick("test rows", {8: 7, 7: 1}),
    )


def _leaves_no_history(overrides, mode):
    """A hand-written step that runs eagerly, where a lone loss has only the values to go by."""
    methods = {OVERRIDES[name].method for name in overrides if OVERRIDES[name].replaces_step}
    return "test_step" in methods if CONFIGURATION == "torch" else bool(methods) and mode == "eager"


def _body(dice, kind, padding, penalised, may_have_state):
    """The parts, the kind of what they give, and its mask: None, "kept" or "lost"."""
    names, mask = [], "kept" if padding else None

    def is_harmless(part):
        return kind in part.takes and (
            mask is None
            or part.on_padding == "blind"
            or (part.on_padding == "masked" and mask == "kept")
            or (part.on_padding == "causal" and padding == "trailing")
        )

    for index in range(dice.pick("depth", {1: 3, 2: 4, 3: 2})):
        odds = _odds(PARTS, is_harmless)
        if not may_have_state or "activity_penalty" in names:
            odds.pop("stateful_rnn", None)
        if "stateful_rnn" in names:
            odds.pop("activity_penalty", None)
        if CONFIGURATION != "torch":
            odds |= {name: odds[name] / 2 for name in odds if PARTS[name].loops}
        if penalised and index == 0:
            odds = {name: odds[name] for name in odds if PARTS[name].penalises}
        names.append(dice.pick(("part", index), odds))
        part = PARTS[names[-1]]
        kind = part.gives or kind
        if kind == "vector":
            mask = None
        elif mask and part.on_padding == "causal" and not part.keeps_mask():
            mask = "lost"
    return tuple(names), kind, mask


def _output(dice, kind, mask, policy, mode, objective):
    odds = _odds(TASKS)
    if kind != "steps" or mask:
        del odds["ctc"]
    if mask:
        del odds["perceptual"]
    name = dice.pick("task", odds)
    if dice.chance("is regression", 0.15):
        name = dice.pick("regression", REGRESSIONS)
    task = TASKS[name]
    half_precision = policy != "float32" and task.crossentropy and dice.chance("half", 0.4)
    head, tail, ending = _head(dice, name, kind, mask, policy, half_precision, mode)
    if heads.HEADS[head].pools:
        kind, mask = "vector", None

    marks = None
    can_mark = task.marks and (kind != "vector" or "ignore_class" in task.marks)
    if can_mark and dice.chance("marked", {None: 0.2, "kept": 0.4, "lost": 0.8}[mask]):
        marks = dice.pick("marks", task.marks)
    form = dice.pick("label form", task.label_forms)
    if name == "one_target" and kind != "vector":  # Stock Keras would take the steps for units.
        form = "column"
    dtypes = [d for d in task.label_dtypes if not (marks and d == "bool")]
    one_a_sample = kind == "vector" or name == "ctc"
    weights = {None: 5, "samples": 2, "positions": 2 * (not one_a_sample)}
    if objective == "terms_step" and not one_a_sample:  # its vector takes one weight a sample
        weights = [None]
    only_weights_hide_padding = mask == "lost" and not marks
    weights = "positions" if only_weights_hide_padding else dice.pick("weights", weights)

    # An accuracy jumps where half precision rounds two scores apart.
    has_accuracy = task.crossentropy and policy == "float32"
    has_accuracy &= not (name == "multilabel" and form == "soft")
    # On JAX the mask does not reach stock Keras's training metrics, so they count the padding.
    has_accuracy &= not (CONFIGURATION == "jax" and mask == "kept" and not marks)
    metric = {
        None: 2,
        "accuracy": 4 * (has_accuracy and not only_weights_hide_padding),
        "weighted_accuracy": 2 * has_accuracy,
        "critic": 0.7 * (mask is None),
    }
    unproven = not heads.HEADS[head].provable
    weighs_classes = name in ("sparse", "categorical", "binary") and form != "soft"
    output = Output(
        task=name,
        head=head,
        tail=tail,
        ending=ending,
        kind=kind,
        padded=mask is not None,
        masked=mask == "kept",
        half_precision=half_precision,
        label_form=form,
        label_dtype="float32" if form == "soft" else dice.pick("label dtype", dtypes),
        marks=marks,
        weights=weights,
        smoothing=0.1 * (task.crossentropy and dice.chance("smoothing", 0.2)),
        class_weight=weighs_classes and dice.chance("class weight", 0.15),
        # A mask that is lost before a loss of the user's own needs ours, or `check_masks=False`.
        our_loss=(mask == "lost" and bool(marks)) or dice.chance("our loss", 0.9),
        states_from_logits=unproven or dice.chance("states from_logits", 0.2),
        metric=dice.pick("metric", metric),
    )
    if name in REGRESSIONS:
        return _regression(dice, output, policy)
    return _varied(dice, output) if variants.is_plain(output) and policy == "float32" else output


def _regression(dice, output, policy):
    odds = _odds(regression.LOSSES, lambda entry: regression.suits(entry, output))
    output = dataclasses.replace(output, regression_loss=dice.pick("by hand", odds | {None: 3}))
    if policy != "float32" or regression.has_one_target(output):
        return output
    # On JAX the mask does not reach stock Keras's training metrics.
    metrics = {None: 1, "by_hand": 2 * (not output.padded), "ours": 3, "ours_weighted": 3}
    return dataclasses.replace(output, regression_metrics=dice.pick("scores", metrics))


def _varied(dice, output):
    def pick(question, table, none):
        return dice.pick(question, _odds(table, lambda entry: entry.suits(output)) | {None: none})

    recipes = {"categorical": ["noise", "rewards"], "binary": ["noise"]}.get(output.task)
    is_simple = output.ending == "logits" and not (output.smoothing or output.class_weight)
    if recipes and is_simple and dice.chance("has recipe", 0.3):
        changes = {"our_loss": False, "metric": None, "label_dtype": "float32"}
        return dataclasses.replace(output, recipe=dice.pick("recipe", recipes), **changes)
    if not (output.smoothing or output.class_weight):
        output = dataclasses.replace(output, variant=pick("variant", variants.LOSSES, 8))
    return dataclasses.replace(output, more_metrics=pick("more metrics", variants.METRICS, 5))


def _head(dice, task_name, kind, mask, policy, half_precision, mode):
    task = TASKS[task_name]

    def suits(head):
        if head.pools and (kind == "vector" or mask == "lost" or task_name == "ctc"):
            return False
        return head.only_for is None or (
            task.crossentropy and task.activation in head.only_for and not half_precision
        )

    head = dice.pick("head", _odds(heads.HEADS, suits))
    if heads.HEADS[head].only_for:
        return head, (), "probabilities"
    ending = "activation" if task.activation and dice.chance("activation", 0.45) else "logits"
    # Uncompiled JAX keeps no logits behind an activation, and there stock Keras clips too.
    no_logits = CONFIGURATION == "jax" and mode != "xla" and ending == "activation"
    may_saturate = policy == "float32" and task.crossentropy and not no_logits
    tail = []
    for index in range(dice.pick("tail length", {0: 4, 1: 4, 2: 1})):
        odds = {
            name: entry.odds
            for name, entry in heads.TAILS.items()
            if task.activation in entry.only_for
            and (not entry.saturates or (may_saturate and not heads.saturates(tail)))
        }
        tail.append(dice.pick(("tail", index), odds))
    return head, tuple(tail), ending


def _overrides(dice, objective, outputs):
    readable = len(outputs) == 1 and not outputs[0].padded

    def suits(override):
        return not (override.replaces_step and objective) and (
            readable or not override.reads_output
        )

    odds = _odds(OVERRIDES, suits)
    count = dice.pick("overrides", {0: 5, 1: 3, 2: 2})
    names = [dice.pick(("override", index), odds) for index in range(count)]
    return tuple({OVERRIDES[name].method: name for name in names}.values())

"""Runs a program on both sides, and compares."""

import contextlib
import dataclasses

import numpy as np

from safelayers import Guard
from tests.differential import callbacks, data, models, pieces, reference, regression
from tests.differential.agreement import Disagreement, StockIsWrong, same_training, same_values
from tests.differential.program import BATCH
from tests.support import CONFIGURATION

# For values, and for the moves of weights. Half precision rounds to 2^-11, or 2^-8.
TOLERANCES = {
    "float32": (2e-5, 5e-4),
    "mixed_float16": (4e-3, 2e-2),
    "mixed_bfloat16": (3e-2, 1.5e-1),
}


@dataclasses.dataclass
class Result:
    context: models.Context
    logs: dict[str, float]
    predictions: list[np.ndarray]
    weights: list[np.ndarray]


def arguments(program, rows, batch=slice(None)):
    """`x`, `y` and `sample_weight`."""
    y = models.packed(program, [labels.given[batch] for labels in rows.labels])
    if all(labels.weights is None for labels in rows.labels):
        return rows.x[batch], y, None
    weights = [
        np.ones(labels.real.shape, "float32") if labels.weights is None else labels.weights
        for labels in rows.labels
    ]
    return rows.x[batch], y, models.packed(program, [each[batch] for each in weights])


def _train(model, program, training, test, guarded):
    """The logs of each epoch, or of each batch."""
    if program.loop == "on_batch":
        if guarded:
            Guard().set_model(model)
        logs = []
        for start in range(0, len(training.x), BATCH):
            model.reset_metrics()
            batch = arguments(program, training, slice(start, start + BATCH))
            logs.append(model.train_on_batch(*batch, return_dict=True))
        return logs
    x, y, sample_weight = arguments(program, training)
    history = model.fit(
        x,
        y,
        sample_weight=sample_weight,
        batch_size=BATCH,
        epochs=2 if program.loop == "two_epochs" else 1,
        validation_data=arguments(program, test) if program.loop == "validated" else None,
        callbacks=[*callbacks.make(program, program.loop == "validated"), *[Guard()] * guarded],
        shuffle=False,
        verbose=0,
    ).history
    return [dict(zip(history, row, strict=True)) for row in zip(*history.values(), strict=True)]


def _named(phase, logs):
    logs = dict(logs)
    for prefix in "", "val_":
        if f"{prefix}objective" in logs:  # see `objectives.Logging`
            logs[f"{prefix}loss"] = logs.pop(f"{prefix}objective")
    return {f"{name} of {phase}": float(value) for name, value in logs.items()}


def _reset_states(model):
    for layer in model.context.network.layers:
        if isinstance(layer, pieces.WithTrackedStates):
            layer.rnn.reset_states()


def _run(program, ours, training, test):
    model = models.compiled(program, ours)
    logs = {}
    guarded = ours and program.safety == "guard"
    for index, each in enumerate(_train(model, program, training, test, guarded), 1):
        logs |= _named(f"training {index}", each)
    x, y, sample_weight = arguments(program, test)
    options = {"batch_size": BATCH, "verbose": 0}
    _reset_states(model)
    tested = model.evaluate(x, y, sample_weight=sample_weight, return_dict=True, **options)
    _reset_states(model)  # The float64 loss is of these predictions, so they must begin alike.
    predictions = model.predict(x, **options)
    if "wraps_predictions" in program.overrides:
        predictions = predictions["wrapped"]
    if program.outputs_by_name:
        predictions = [predictions[name] for name in models.OUTPUT_NAMES]
    elif len(program.outputs) == 1:
        predictions = [predictions]
    predictions = [np.array(each, "float64") for each in predictions]
    logs |= _named("evaluate", tested)
    return Result(model.context, logs, predictions, model.context.weights())


def _initial_weights(program):
    context = models.Context(program, ours=False)
    context.make_network()(models.model_input(program))
    return context.weights()


@contextlib.contextmanager
def _compiling_quickly():
    import jax

    option = "jax_disable_most_optimizations"
    before = jax.config.values[option]
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _run_stock(program, training, test):
    """Its result, and the float64 loss."""
    try:
        stock = _run(program, False, training, test)
        exact = reference.loss(stock.context, test, stock.predictions)
        same_values("loss", stock.logs["loss of evaluate"], exact, TOLERANCES[program.policy][0])
        if not np.isfinite(list(stock.logs.values())).all():
            raise Disagreement(f"not finite: {stock.logs}")
    except Exception as error:
        raise StockIsWrong(f"{type(error).__name__}: {error}") from error
    return stock, exact


def _compare(program, ours, training, test):
    stock, exact = _run_stock(program, training, test)
    for_values, for_moves = TOLERANCES[program.policy]
    shared = {name for name in ours.logs if not regression.is_ours(name)}
    if shared != stock.logs.keys():
        raise Disagreement(f"only one side logs {sorted(shared ^ stock.logs.keys())}")
    for name, value in stock.logs.items():
        same_values(name, ours.logs[name], value, for_values)
    same_values("loss against float64", ours.logs["loss of evaluate"], exact, for_values)
    same_training(ours.weights, stock.weights, _initial_weights(program), for_moves)
    for index, (output, labels) in enumerate(zip(program.outputs, test.labels, strict=True)):
        real = labels.real if output.padded else ...
        mine = reference.as_meant(output, True, ours.predictions[index])
        theirs = reference.as_meant(output, False, stock.predictions[index])
        same_values(f"prediction {index}", mine[real], theirs[real], for_values)
        if output.regression_metrics in ("ours", "ours_weighted"):
            exact = regression.expected(output, labels, theirs, output.weights == "positions")
            for name, value in exact.items():
                (key,) = (x for x in ours.logs if x.endswith(f"{name}{index} of evaluate"))
                same_values(key, ours.logs[key], value, 10 * for_values)


def _is_the_same_eagerly(program):
    """TensorFlow runs these few steps far sooner than it compiles them."""
    # XLA draws other random numbers.
    draws = program.mode == "xla" and any("dropout" in name for name in program.body)
    return CONFIGURATION in ("tensorflow", "tf_keras") and program.mode != "eager" and not draws


def check(program):
    """Raises `StockIsWrong`, a `Disagreement`, or whatever our side raises."""
    rows = [data.draw(program, count) for count in (program.training_rows, program.test_rows)]
    with pieces.policy(program.policy):
        try:
            ours = _run(program, True, *rows)
        except Exception:
            _run_stock(program, *rows)
            raise
        if _is_the_same_eagerly(program):
            # Agreement with eager stock Keras is enough. Anything else is judged like for like.
            with contextlib.suppress(Disagreement, StockIsWrong):
                eager = dataclasses.replace(program, mode="eager", steps_per_execution=1)
                return _compare(eager, ours, *rows)
        if CONFIGURATION == "jax":
            # So is agreement with quickly compiled stock Keras. XLA's optimisations change the
            # rounding, which can break a tie in a maximum the other way.
            with contextlib.suppress(Disagreement, StockIsWrong), _compiling_quickly():
                return _compare(program, ours, *rows)
        _compare(program, ours, *rows)

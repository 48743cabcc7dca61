"""What a subclass overrides or reads, and what a program does with a model, is as in Keras."""

import functools
import inspect
import pickle

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, CTCLoss, SafeLayersError, SafeModel
from tests.differential.overrides import OwnTrainStep
from tests.models.test_safe_model import ONE, Doubled, Stack, compiled, unit
from tests.references import normal, sparse_terms
from tests.support import CONFIGURATION, close, keras, ops, spread, to_numpy

pytestmark = spread

layers = keras.layers


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(10 * ops.sum(x))
        return x


def error(y, y_pred):
    return ops.mean(ops.subtract(y_pred, y) ** 2)


def train(**methods):
    """The logs and the gradient at w = 1, where the data loss is w^2 and the penalty 10 w."""
    model = compiled(type("Own", (Stack,), methods)(unit(), Penalty()), "mse", rate=1.0)
    logs = model.train_on_batch(ONE, 0 * ONE, return_dict=True)
    return logs, 1 - model.get_weights()[0].item()


OVERRIDES = {
    "weighs": (lambda self, *batch: error(*batch[1:3]) + 0.01 * sum(self.losses), 1.1, 2.1),
    "scales": (lambda self, *batch: 0.5 * Stack.compute_loss(self, *batch), 5.5, 6),
    "ignores": (lambda self, *batch: error(*batch[1:3]), 1, 2),
}


@pytest.mark.parametrize("through_compute_step", [False, True])
@pytest.mark.parametrize("name", OVERRIDES)
def test_an_overridden_compute_loss_is_the_whole_loss(name, through_compute_step):
    override, loss, gradient = OVERRIDES[name]

    def compute_step(self, x, y, sample_weight, training):
        return self.compute_loss(x, y, self(x), sample_weight), None

    methods = {"compute_step": compute_step} if through_compute_step else {}
    logs, slope = train(compute_loss=lambda self, x, y, p, w: override(self, x, y, p, w), **methods)
    close([logs["loss"], slope], [loss, gradient])


def test_a_step_that_reads_the_penalties_weighs_them():
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self(x)
        return {"fit": self.compute_loss(x, y, y_pred), "kl": 0.01 * sum(self.losses)}, y_pred

    logs, slope = train(compute_step=compute_step)
    close([logs["fit"], logs["kl"], logs["loss"], slope], [1, 0.1, 1.1, 2.1])


def test_a_step_that_never_calls_the_override_still_gets_the_penalties():
    logs, slope = train(
        compute_loss=lambda self, x, y, p, w: error(y, p),
        compute_step=lambda self, x, y, w, training: (error(y, self(x)), None),
    )
    close([logs["loss"], slope], [11, 12])


def classifier(cls):
    inputs = keras.Input((1,))
    model = cls(inputs, layers.Dense(3)(layers.Dense(2)(inputs)))
    return compiled(model, AutoCrossentropy(dtype="float32"), metrics=[AutoAccuracy()])


@pytest.mark.parametrize("cls", [SafeModel, Doubled])
def test_a_functional_model_pickles(cls):
    model = classifier(cls)
    copy = pickle.loads(pickle.dumps(model))
    assert type(copy) is type(model)
    close(copy(ONE), to_numpy(model(ONE)))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_checkpoint_in_the_old_format_loads(tmp_path):
    model, path = classifier(SafeModel), str(tmp_path / "model.h5")
    model.fit(ONE, np.array([1]), verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    loaded = keras.models.load_model(path)
    assert isinstance(loaded, SafeModel)
    close(
        loaded.evaluate(ONE, np.array([2]), verbose=0),
        model.evaluate(ONE, np.array([2]), verbose=0),
    )


def test_freezing_a_layer_with_no_new_compile():
    def second_fit(cls):
        inputs, first = keras.Input((1,)), unit()
        model = compiled(cls(inputs, unit()(first(inputs))), "mse")
        model.fit(ONE, 0 * ONE, verbose=0)
        first.trainable = False
        model.fit(ONE, 0 * ONE, verbose=0)
        return model.get_weights()

    if CONFIGURATION == "jax":  # where stock Keras fails too
        with pytest.raises(SafeLayersError, match="compile again"):
            second_fit(SafeModel)
    else:
        close(np.array(second_fit(SafeModel)), second_fit(keras.Model))


@pytest.mark.parametrize("cls", [SafeModel, keras.Model])
def test_an_error_that_a_callback_catches_changes_nothing(cls):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            SafeLayersError("only made")
            with pytest.raises(SafeLayersError):
                AutoCrossentropy(class_weight=[1, 2])([5], normal(1, 2))
            self.model.optimizer.learning_rate.assign(0.0)

    inputs = keras.Input((1,))
    model = compiled(cls(inputs, unit()(inputs)), "mse")
    model.fit(np.ones((3, 1)), np.zeros((3, 1)), batch_size=1, verbose=0, callbacks=[Stop()])
    close(model.get_weights()[0], [[0.8]])


@pytest.mark.parametrize("dtype", ["float32", "float16", "mixed_bfloat16", "float64"])
def test_losses_take_a_dtype(dtype):
    if dtype == "float64" and CONFIGURATION in ("jax", "torch"):
        pytest.skip("there Keras computes in float64 only if the whole process does")
    z = normal(1, 1, 3)
    for cls in AutoCrossentropy, CTCLoss:
        loss = cls.from_config(cls(dtype=dtype).get_config())
        value = loss([[1]], z)
        assert str(value.dtype).count(dtype.removeprefix("mixed_"))
        tolerance = {"64": 1e-12, "32": 1e-6, "16": 1e-2}[dtype[-2:]]
        # TensorFlow 2.19 cannot hand NumPy a bfloat16 scalar.
        close(value[None], [sparse_terms(1, z[0, 0])], tolerance)


def test_a_subclass_may_use_any_name_that_keras_leaves_free():
    inputs = keras.Input((1,))
    stock, ours = (compiled(cls(inputs, unit()(inputs)), "mse") for cls in (keras.Model, SafeModel))
    for model in stock, ours:
        model.fit(ONE, ONE, verbose=0)
    added = {name for name in {*dir(ours)} - {*dir(stock)} if not name.startswith("_safe")}
    added -= {"save_assets", "load_assets"}  # which Keras calls on any model that has them
    assert {name for name in added if name[0] != "_"} == {"compute_step", "check_masks", "minimize"}


def test_a_layer_that_only_looks_at_the_penalties_takes_none_away():
    def call(self, x):
        y = Stack.call(self, x)
        assert isinstance(self.losses, list)
        return y

    logs, slope = train(call=call, compute_step=lambda self, x, y, w, t: (error(y, self(x)), None))
    close([logs["loss"], slope], [11, 12])


@pytest.mark.only("tensorflow", "jax", "torch")
def test_an_optimizer_with_no_learning_rate():
    class Fixed(keras.optimizers.SGD):
        @property
        def learning_rate(self):
            raise AttributeError("there is none")

        def apply(self, grads, trainable_variables=None):
            for gradient, weight in zip(grads, self._trainable_variables, strict=True):
                weight.assign_sub(0.1 * gradient)

    model = Stack(unit())
    model.compile(Fixed(), "mse")
    model.train_on_batch(ONE, 0 * ONE)
    close(model.get_weights()[0], [[0.8]])


def test_a_safe_model_sets_no_method_on_itself_or_its_optimizer():
    class Own(Stack):
        def compute_loss(self, *batch, **options):
            return 2 * super().compute_loss(*batch, **options)

    model = compiled(Own(unit()), "mse")
    close(model.fit(ONE, 0 * ONE, verbose=0).history["loss"], [2])
    assert type(model) is Own
    for owner in model, model.optimizer:
        functions = [name for name, value in vars(owner).items() if callable(value)]
        methods = {name for name in functions if inspect.isfunction(getattr(type(owner), name, 0))}
        assert methods <= {"build", "quantize"}  # which Keras wraps


def test_a_step_that_a_mixin_or_a_decorator_brings_is_guarded():
    class Mixin:
        def test_step(self, *batch):
            return super().test_step(*batch)

    def decorated(step):
        return functools.wraps(step)(lambda self, *batch: step(self, *batch))

    class Own(Mixin, Stack):
        train_step = decorated(Stack.train_step)

    model = compiled(Own(layers.Dense(2)), AutoCrossentropy())
    for method in model.evaluate, model.fit:
        with pytest.raises(SafeLayersError, match=r"(?s)label 5.*step 1"):
            method(ONE, np.array([5]), verbose=0)


def test_an_error_is_a_plain_exception():
    model = compiled(keras.Sequential([keras.Input((1,)), layers.Dense(1, "softmax")]), "mse")
    model.compile("sgd", AutoCrossentropy())
    with pytest.raises(SafeLayersError, match="softmax over one unit") as caught:
        model.fit(ONE, ONE, verbose=0)
    assert type(caught.value) is SafeLayersError
    assert [name for name, x in vars(SafeLayersError).items() if callable(x)] == ["__init__"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).code == "single_softmax_unit"


@pytest.mark.only("tf_keras", "torch")
def test_a_hand_written_step_logs_nothing_of_the_step_that_it_replaces():
    class Own(OwnTrainStep, Stack):
        def compute_step(self, x, y, sample_weight, training):
            return {"unused": ops.sum(self(x))}, None

    model = Own(unit())
    model.compile("sgd", "mse", run_eagerly=True)
    assert model.train_on_batch(ONE, 0 * ONE, return_dict=True) == {"loss": 1}

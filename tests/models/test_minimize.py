"""Steps with several updates, against loops written by hand for each framework."""

import numpy as np
import pytest

from safelayers import AutoAccuracy, AutoCrossentropy, SafeModel, gradient
from tests.by_hand import descend, slope
from tests.guarding.test_faults import message_of, state
from tests.models.test_safe_model import ONE, compiled, stepping, unit
from tests.references import ids, normal
from tests.support import CONFIGURATION, XLA, close, keras, ops, spread, to_numpy, to_tensor

pytestmark = spread
layers, optimizers = keras.layers, keras.optimizers
STEPS, ROWS = 10, 4
X = normal(STEPS * ROWS, 4)  # two columns of noise, and two of data


def network(*middle, units=1, **options):
    stack = layers.Dense(3, "tanh", **options), *middle, layers.Dense(units)
    model = keras.Sequential([keras.Input((2,)), *stack])
    model.set_weights([np.abs(w) if w.ndim == 1 else w for w in map(like, model.get_weights())])
    return model


def like(weight):
    return normal(*weight.shape) / 2


def softplus(x):
    return ops.mean(ops.softplus(ops.cast(x, "float32")))


@keras.saving.register_keras_serializable("tests")
class GAN(SafeModel):
    def __init__(self, noisy=False, **kwargs):
        super().__init__(**kwargs)

        def middle(seed):
            dropout = [layers.Dropout(0.3, seed=seed)] * noisy
            return layers.BatchNormalization(momentum=0.8), *dropout

        self.maker, self.critic = network(*middle(1), units=2), network(*middle(2))

    def call(self, x):
        return self.maker(x[:, :2])

    def critic_loss(self, x, **flag):
        made = self.maker(x[:, :2], **flag)
        return softplus(-self.critic(x[:, 2:], **flag)) + softplus(self.critic(made, **flag))

    def maker_loss(self, x, **flag):
        return softplus(-self.critic(self.maker(x[:, :2], **flag), **flag))

    def compute_step(self, x, y, sample_weight, training):
        critic = self.minimize(lambda: self.critic_loss(x), self.critic, "critic")
        maker = self.minimize(lambda: self.maker_loss(x), self.maker, "maker")
        return {"critic": critic, "maker": maker}, None


def pair():
    return {"critic": optimizers.Adam(0.01, epsilon=1e-3), "maker": optimizers.SGD(0.1, 0.9)}


def trained(model, optimizer, x=X, y=None, **options):
    model.compile(optimizer, jit_compile=XLA, **options)
    return model.fit(x, y, ROWS, shuffle=False, verbose=0).history


def batches():
    return map(to_tensor, np.split(X, STEPS))


def same_weights(model, expected, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        close(ours, theirs, tolerance)


@pytest.fixture
def seeded_dropout():
    """tf_keras's own draws cannot be repeated."""
    if CONFIGURATION == "tf_keras":
        keras.backend.experimental.enable_tf_random_generator()
    yield
    if CONFIGURATION == "tf_keras":
        keras.backend.experimental.disable_tf_random_generator()


def test_an_alternating_gan_with_batch_norm_and_dropout(seeded_dropout):
    model, twin, own = GAN(noisy=True), GAN(noisy=True), pair()
    logs, moving = trained(model, pair()), twin.non_trainable_variables

    def step(x):
        parts = ("critic", twin.critic_loss, twin.critic), ("maker", twin.maker_loss, twin.maker)
        return [
            descend(own[key], lambda f=loss: f(x, training=True), part.trainable_weights, moving)
            for key, loss, part in parts
        ]

    if CONFIGURATION in ("tensorflow", "tf_keras"):  # whose XLA draws other numbers
        step = __import__("tensorflow").function(step, jit_compile=True)
    losses = np.mean([list(map(to_numpy, step(x))) for x in batches()], 0)
    same_weights(model, twin)
    close([*logs["critic"], *logs["maker"], *logs["loss"]], [*losses, sum(losses)])


class WGAN(SafeModel):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = network(units=2), network(kernel_regularizer="l2")

    def critic_loss(self, x, slope):
        real, made = x[:, 2:], self.maker(x[:, :2])
        norms = ops.sqrt(ops.sum(slope(self.critic, (real + made) / 2) ** 2, -1))
        return ops.mean(self.critic(made) - self.critic(real)) + ops.mean((norms - 1) ** 2)

    def maker_loss(self, x):
        return -ops.mean(self.critic(self.maker(x[:, :2])))

    def compute_step(self, x, y, sample_weight, training):
        for _ in range(5):
            critic = self.minimize(lambda: self.critic_loss(x, gradient), self.critic, "critic")
        maker = self.minimize(lambda: self.maker_loss(x), self.maker.trainable_variables, "maker")
        return {"critic": critic, "maker": maker}, None


def test_a_wgan_with_a_gradient_penalty_and_five_critic_updates():
    model, twin, own = WGAN(), WGAN(), pair()
    trained(model, pair())
    critic, maker = twin.critic.trainable_weights, twin.maker.trainable_weights

    def penalised(x):
        return twin.critic_loss(x, slope) + 0.01 * ops.sum(ops.square(critic[0]))

    for x in batches():
        for _ in range(5):
            descend(own["critic"], lambda x=x: penalised(x), critic)
        descend(own["maker"], lambda x=x: twin.maker_loss(x), maker)
    same_weights(model, twin)
    close(model.optimizer["critic"].iterations * 1, 5 * STEPS)


class Student(SafeModel):
    def __init__(self, averages=False, minimizes=True):
        super().__init__()
        self.student, self.teacher = network(units=3), network(layers.Dense(2), units=3)
        if averages:
            self.teacher = network(units=3)
            self.teacher.set_weights([w + 0.3 for w in self.teacher.get_weights()])
        self.averages, self.minimizes = averages, minimizes

    def distance(self, x):
        target = self.teacher(x[:, 2:], training=False)
        target = target if self.minimizes else ops.stop_gradient(target)
        return ops.mean((self.student(x[:, :2]) - target) ** 2, -1)

    def average(self):
        for old, new in zip(self.teacher.weights, self.student.weights, strict=True):
            old.assign(0.9 * old + 0.1 * new)

    def compute_step(self, x, y, sample_weight, training):
        if self.minimizes:
            loss = self.minimize(lambda: self.distance(x), self.student)
        else:
            loss = self.distance(x)
        if training and self.averages:
            self.average()
        return loss, None


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(("averages", "minimizes"), [(False, True), (True, True), (True, False)])
def test_a_teacher_that_was_never_frozen(averages, minimizes):
    def optimizer():
        return optimizers.AdamW(0.01, 0.1, epsilon=1e-3)

    model, twin, own = Student(averages, minimizes), Student(averages, minimizes), optimizer()
    before = model.teacher.get_weights()
    trained(model, optimizer())
    for x in batches():
        if averages and not minimizes:  # then the update comes after all of `compute_step`
            pairs = zip(twin.teacher.get_weights(), twin.student.get_weights(), strict=True)
            later = [0.9 * old + 0.1 * new for old, new in pairs]
        descend(own, lambda x=x: ops.mean(twin.distance(x)), twin.student.trainable_weights)
        if averages:
            twin.average() if minimizes else twin.teacher.set_weights(later)
    same_weights(model, twin)
    if not averages:
        np.testing.assert_equal(model.teacher.get_weights(), before)
    after = state(model)
    model.evaluate(X[:ROWS], verbose=0)
    np.testing.assert_equal(state(model), after)


def test_a_queue_is_written_once_a_step_and_read_as_it_was():
    def step(self, x, y, sample_weight, training):
        loss = ops.sum(ops.matmul(self.stack[0](x), self.queue))
        self.queue.assign(self.queue + ops.stop_gradient(x))
        return loss, None

    model = stepping(step, unit())
    model.queue = model.add_weight(shape=(1, 1), initializer="ones", trainable=False, name="queue")
    compiled(model).fit(np.ones((2, 1)), batch_size=1, verbose=0)
    close([to_numpy(model.queue * 1), model.stack[0].get_weights()[0]], [[[3]], [[0.7]]])
    assert "inputs hold nan" in message_of(model.fit, np.nan * ONE, verbose=0)
    close(model.queue * 1, [[3]])


def test_a_fault_takes_earlier_updates_back():
    class Fragile(GAN):
        def maker_loss(self, x):
            return super().maker_loss(x) + ops.mean(ops.log(x[:, 0]))

    model, x = Fragile(), np.abs(X[:12])
    trained(model, pair(), x)
    before, x[1, 0] = state(model), 0
    text = message_of(model.fit, x, batch_size=ROWS, shuffle=False, verbose=0)
    assert text.startswith("The loss of minimize for 'maker' is not finite")
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_training_resumes_exactly(policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    model = GAN()
    model(X[:1])
    trained(model, pair(), X[:20])
    model.save(tmp_path / "gan.keras")
    loaded = keras.saving.load_model(tmp_path / "gan.keras")
    np.testing.assert_equal(state(loaded), state(model))
    for each in model, loaded:
        each.fit(X[20:], batch_size=ROWS, shuffle=False, verbose=0)
    np.testing.assert_equal(state(loaded), state(model))
    if policy == "mixed_float16":
        scaled = [
            isinstance(x, keras.mixed_precision.LossScaleOptimizer)
            for x in model.optimizer.values()
        ]
        assert scaled == [True, True]
        keras.mixed_precision.set_global_policy("float32")
        assert not np.allclose(model.get_weights()[0], GAN().get_weights()[0], atol=1e-3)


def test_backup_and_restore(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def fit(*callbacks):
        model = GAN()
        model(X[:1])
        model.compile(pair(), jit_compile=XLA)
        model.fit(X[:8], None, ROWS, 2, 0, list(callbacks), shuffle=False)
        return state(model)

    with pytest.raises(KeyboardInterrupt):
        fit(keras.callbacks.BackupAndRestore(tmp_path), Crash())
    np.testing.assert_equal(fit(keras.callbacks.BackupAndRestore(tmp_path)), fit())


def two_units(first, second=None, optimizer=None):
    def step(self, x, y, sample_weight, training):
        a, b = self.stack
        return first(self, a, b, x) + (second(self, a, b, x) if second else 0), None

    model = stepping(step, unit(name="a"), unit(name="b"))
    model(ONE)
    rates = {"a": optimizers.SGD(0.1), "b": optimizers.SGD(0.2, use_ema=True, ema_momentum=0.0)}
    model.compile(optimizer or rates, jit_compile=XLA)
    return model


def on_a(self, a, b, x):
    return self.minimize(lambda: ops.sum(b(a(x))), a, "a")


def on_b(self, a, b, x):
    return self.minimize(lambda: b(a(x)), [b], "b")


def test_a_callback_reads_and_sets_the_rates():
    class Halve(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rate = self.model.optimizer["a"].learning_rate
            self.model.optimizer["a"].learning_rate = to_numpy(rate * 1) / 2

    model = two_units(on_a, on_b)
    model.fit(np.ones((2, 1)), batch_size=1, verbose=0, callbacks=[Halve()])
    a = 0.9 - 0.05 * 0.82
    close(np.ravel(model.get_weights()), [a, 0.82 - 0.2 * a])
    with pytest.raises(ValueError, match=r"optimizer\['a'\]"):
        model.optimizer.learning_rate = 0.5


def too_early(self, a, b, x):
    y = a(x)
    return self.minimize(lambda: ops.sum(b(y)), a, "a")


MISTAKES = {
    "the optimizers ['a', 'b']": (lambda s, a, b, x: s.minimize(lambda: a(x), a, "A"), on_b),
    "optimizer=None": (lambda s, a, b, x: s.minimize(lambda: a(x), a), on_b),
    "compiled with one optimizer": (on_a, None, "sgd"),
    "optimizer 'b', but its step never uses it": (on_a,),
    "optimizer 'a', but its step never uses it": (lambda s, a, b, x: ops.sum(b(a(x))),),
    "does not depend on layer 'b'": (
        lambda s, a, b, x: s.minimize(lambda: a(x), [a, b], "a"),
        on_b,
    ),
    "computed before minimize is a constant": (too_early, on_b),
    "another set of weights": (on_a, lambda s, a, b, x: s.minimize(lambda: b(x), b, "a")),
    "with a function": (lambda s, a, b, x: s.minimize(a(x), a, "a"), on_b),
    "the model does not train": (lambda s, a, b, x: s.minimize(lambda: a(x), [x], "a"), on_b),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    model = two_units(*MISTAKES[message])
    assert message in message_of(model.fit, ONE, verbose=0)
    close(np.ravel(model.get_weights()), [1, 1])


def test_each_call_adds_its_own_penalties_and_the_metrics_get_the_predictions():
    def step(self, x, y, sample_weight, training):
        a, b = self.stack
        loss = self.minimize(lambda: self.compute_loss(x, y, b(a(x)), sample_weight), a)
        return loss, b(a(x))

    def penalised(strength):
        l2 = keras.regularizers.L2(strength)
        return layers.Dense(
            2, None, False, "identity", kernel_regularizer=l2, activity_regularizer=l2
        )

    x, y, weights = normal(6, 2), ids(2, 6), np.arange(6.0)
    model = stepping(step, penalised(0.1), penalised(0.2))
    compiled(model, AutoCrossentropy(), metrics=[AutoAccuracy()])
    logs = model.fit(x, y, sample_weight=weights, verbose=0).history
    inputs, first, second = keras.Input((2,)), penalised(0.1), penalised(0.2)
    stock = keras.Model(inputs, second(first(inputs)))
    compiled(stock, keras.losses.SparseCategoricalCrossentropy(True))
    stock.fit(x, y, sample_weight=weights, verbose=0)
    close(np.array(model.get_weights()), [stock.get_weights()[0], np.eye(2)])
    close(logs["accuracy"], [np.mean((x @ stock.get_weights()[0]).argmax(1) == y)])

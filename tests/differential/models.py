"""A program as a compiled model: on stock Keras, or with our parts."""

from safelayers import SafeModel
from tests.differential import heads, optimizers, pieces, scoring
from tests.differential.bodies import PARTS, SOURCES
from tests.differential.objectives import OBJECTIVES
from tests.differential.overrides import OVERRIDES
from tests.differential.pieces import KERAS_2
from tests.differential.program import BATCH
from tests.differential.tasks import TASKS
from tests.support import keras, ops

OUTPUT_NAMES = ("first", "second")
LOSS_WEIGHTS = (1.0, 0.3)


def packed(program, values):
    """One value for each output, in the structure of the model's outputs."""
    if program.outputs_by_name:
        return dict(zip(OUTPUT_NAMES, values, strict=True))
    return list(values) if len(values) > 1 else values[0]


def model_input(program):
    source = SOURCES[program.source]
    has_state = any(PARTS[name].stateful for name in program.body)
    return keras.Input(source.shape, BATCH if has_state else None, dtype=source.dtype)


def chain(stack, x, unfold=False, **flag):
    for layer in stack:
        x = layer.call(x) if unfold and isinstance(layer, pieces.Block) else layer(x, **flag)
    return x


class Network:
    """The layers of a program, not yet joined."""

    def __init__(self, program, ours):
        kit, source = pieces.Kit(program.seed, ours), SOURCES[program.source]
        self.body, kind = source.make(kit, bool(program.padding)), source.kind
        for name in program.body:
            self.body += PARTS[name].make(kit)
            kind = PARTS[name].gives or kind
        self.heads = []
        for output in program.outputs:
            with pieces.policy(program.policy if output.half_precision else "float32"):
                self.heads.append(heads.make(output, kit, kind))

    @property
    def layers(self):
        return [layer for stack in (self.body, *self.heads) for layer in stack]

    def weights(self):
        return [
            weight
            for layer in self.layers
            for weight in layer.weights
            if weight.name != "rnn_state"
        ]

    def __call__(self, x, unfold=False, **flag):
        x = chain(self.body, x, unfold, **flag)
        return [chain(head, x, unfold, **flag) for head in self.heads]


class Context:
    """What a model's methods need, in an object that Keras does not look into."""

    def __init__(self, program, ours):
        self.program, self.ours, self.network = program, ours, None
        self.critics = [
            pieces.Critic(TASKS[output.task].units, program.frozen_critic)
            for output in program.outputs
        ]
        self.critic = self.critics[0]
        pairs = zip(self.program.outputs, self.critics, strict=True)
        self.losses = [scoring.loss(output, self.ours, critic) for output, critic in pairs]
        for loss, name in zip(self.losses, OUTPUT_NAMES, strict=False):
            loss.name = name  # the logs of a subclassed model are named after its losses

    def make_network(self):
        self.network = Network(self.program, self.ours)
        return self.network

    def meant(self, y_pred):
        return scoring.as_meant(self.program.outputs[0], self.ours, y_pred)

    def data_loss(self, y, y_pred, sample_weight):
        loss = self.losses[0]
        if not isinstance(loss, keras.losses.Loss):
            loss, function = keras.losses.Loss(name="function"), loss
            loss.call = function
        return ops.cast(loss(y, y_pred, sample_weight), "float32")

    def weights(self):
        others = [weight for critic in self.critics for weight in critic.network.weights]
        return [pieces.float64(weight) for weight in self.network.weights() + others]


class Calls:
    def call(self, x, training=None):
        return packed(self.context.program, self.context.network(x, training=training))


class CallsWithoutFlag:
    def call(self, x):
        return packed(self.context.program, self.context.network(x))


class MakesLayersInBuild(Calls):
    def build(self, input_shape):
        # Keras 3 may build inside a trace, so the layers are built here, not at their first call.
        if self.context.network is None:
            network = self.context.make_network()
            self.stack = network.layers
            network(model_input(self.context.program))
        self.built = True


def _model_class(program, ours):
    safe = ours and program.safety == "safe_model"
    bases = [OVERRIDES[name].mixin for name in program.overrides]
    if program.objective:
        objective = OBJECTIVES[program.objective]
        bases.append((safe and objective.with_compute_step) or objective.stock)
    if program.style == "subclassed_with_build":
        bases.append(MakesLayersInBuild)
    elif program.style.startswith("subclassed"):
        # Only a SafeModel is sure to pass on a flag that `call` does not take.
        bases.append(CallsWithoutFlag if safe and program.style.endswith("flag") else Calls)
    base = SafeModel if safe else keras.Sequential if program.style == "sequential" else keras.Model
    return type("Generated", (*bases, base), {}) if bases else base


def _joined(kind, context):
    program = context.program
    if program.style == "subclassed_with_build":
        return kind()
    network = context.make_network()
    if program.style.startswith("subclassed"):
        model = kind()
        model.stack = network.layers
        return model
    inputs = model_input(program)
    if program.style == "sequential":
        return kind([inputs, *network.layers])
    if program.style == "nested":
        inner = model_input(program)
        features = keras.Model(inner, chain(network.body, inner))(inputs)
        outputs = [keras.Sequential(head)(features) for head in network.heads]
    else:
        outputs = network(inputs, unfold=True)
    if len(outputs) > 1:  # the logs are named after the last layers
        pairs = zip(OUTPUT_NAMES, outputs, strict=True)
        outputs = [pieces.layers.Activation(None, name=n, dtype=y.dtype)(y) for n, y in pairs]
    return kind(inputs, packed(program, outputs))


def compiled(program, ours):
    context = Context(program, ours)
    model = _joined(_model_class(program, ours), context)
    model.context = context
    scored = enumerate(zip(program.outputs, context.critics, strict=True))
    metrics = [scoring.metrics(output, ours, critic, index) for index, (output, critic) in scored]
    plain, weighted = zip(*metrics, strict=True)
    several = len(program.outputs) > 1
    model.compile(
        optimizers.make(program),
        loss=packed(program, context.losses),
        loss_weights=packed(program, LOSS_WEIGHTS) if several else None,
        metrics=packed(program, plain) if any(plain) else None,
        weighted_metrics=packed(program, weighted) if any(weighted) else [] if KERAS_2 else None,
        jit_compile=program.mode == "xla",
        run_eagerly=program.mode == "eager",
        steps_per_execution=program.steps_per_execution,
    )
    return model

"""One of two torch processes. It first trains alone on the whole batches, for comparison."""

import os
import sys

os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import pytest
import torch.distributed

import safelayers as sl
from tests.programs.pair import Pair, pair
from tests.references import ids, normal
from tests.support import keras, ops

layers = keras.layers
RANK, MEETING_FILE = int(sys.argv[1]), sys.argv[2]
X, TAGS = ids(5, 16, 3), ids(3, 16, 3)
TAGS[:2, 1:], TAGS[9] = -1, -1  # so the processes hold different numbers of real positions
OWN_ROWS = (np.arange(16) % 4 < 3) == (RANK == 0)  # and of rows: three and one


class Penalised(sl.SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        y_pred = self.layers[2](self.layers[1](x))  # past the model's own call
        return {"fit": self.compute_loss(x, y, y_pred), "size": ops.mean(y_pred**2, (1, 2))}, y_pred


def tagger(cls):
    tokens = keras.Input((3,), dtype="int32")
    model = cls(tokens, layers.Dense(3, kernel_regularizer="l2")(layers.Embedding(5, 2)(tokens)))
    model.set_weights([normal(*w.shape) for w in model.get_weights()])
    loss = sl.AutoCrossentropy(ignore_class=-1)
    model.compile(keras.optimizers.SGD(0.3, momentum=0.9), loss, metrics=[sl.AutoAccuracy()])
    return model


def fit(model, x, y, **options):
    """Four steps. Keras would divide arrays between the processes by itself."""
    batches = list(zip(np.split(x, 4), np.split(y, 4), strict=True))
    logs = model.fit((batch for batch in batches), steps_per_epoch=4, verbose=0, **options).history
    return logs | dict(enumerate(model.get_weights()))


alone = {cls: fit(tagger(cls), X, TAGS) for cls in (sl.SafeModel, Penalised)}
ROWS = np.abs(normal(16, 4))
ROWS[7, 0] = 0  # on the second process


def two_updates(x):
    model = Pair()
    model.compile(pair())
    return model, fit(model, x, x, callbacks=[sl.Guard(1)])


_, paired = two_updates(ROWS)
torch.distributed.init_process_group("gloo", f"file://{MEETING_FILE}", rank=RANK, world_size=2)
for cls, expected in alone.items():
    together = fit(tagger(cls), X[OWN_ROWS], TAGS[OWN_ROWS])
    assert together.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(together[name], value, 1e-5, 1e-6, err_msg=str(name))

model, together = two_updates(ROWS[OWN_ROWS])
for name, value in paired.items():
    np.testing.assert_allclose(together[name], value, 1e-5, 1e-6, err_msg=str(name))
with pytest.raises(sl.SafeLayersError, match="born in layer 'log'"):
    fit(model, ROWS[OWN_ROWS], ROWS[OWN_ROWS])

for cls in sl.SafeModel, keras.Model:
    model = tagger(cls)
    for part, message in (1, "label 7"), (0, "id 7"):
        data, before = [X[OWN_ROWS], TAGS[OWN_ROWS]], model.get_weights()
        if RANK == 1:
            data[part][0, 0] = 7
        with pytest.raises(sl.SafeLayersError, match=f"(?s){message}.*step 1 of epoch 1"):
            fit(model, *data, callbacks=[sl.Guard()])
        np.testing.assert_equal(model.get_weights(), before)
    assert np.isfinite(fit(model, X[OWN_ROWS], TAGS[OWN_ROWS])["loss"])
torch.distributed.barrier()
# All has passed. Gloo's threads now and then abort the process while Python shuts down.
os._exit(0)

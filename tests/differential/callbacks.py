"""Callbacks that a correct program may have. Both sides get them."""

from tests.support import keras

stock = keras.callbacks


class Score(stock.Callback):
    """It logs a key of its own, and sets an attribute that no step reads."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.last_epoch = epoch
        logs["score"] = float(epoch)


CALLBACKS = {
    "early_stopping": lambda key: [stock.EarlyStopping(key, patience=9, mode="min")],
    "own_key": lambda _: [Score(), stock.EarlyStopping("score", mode="max")],
    "on_batch": lambda _: [stock.LambdaCallback(on_train_batch_end=lambda batch, logs: None)],
}


def make(program, is_validated):
    if program.callbacks is None:
        return []
    return CALLBACKS[program.callbacks]("val_loss" if is_validated else "loss")

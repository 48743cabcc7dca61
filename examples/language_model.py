"""A language model whose logits never exist all at once.

It has 20,000 words and a tied embedding. A batch's logits would take 160 MB, and their gradient as
much again; `linear_crossentropy` goes through them 128 rows at a time.
"""

import argparse

import keras
import numpy as np
from keras import ops

from safelayers import KeepMask, SafeModel, linear_crossentropy

WORDS, DEPTH, STEPS = 20_000, 64, 32


@keras.saving.register_keras_serializable()
class LanguageModel(SafeModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(WORDS, DEPTH, mask_zero=True)
        self.memory = KeepMask(keras.layers.GRU(DEPTH, return_sequences=True))

    def hidden_states(self, tokens):
        return self.memory(self.embedding(tokens))

    def call(self, tokens):
        """The logits of each next word, for `predict`."""
        return ops.matmul(self.hidden_states(tokens), ops.transpose(self.embedding.embeddings))

    def compute_step(self, x, y, sample_weight, training):
        hidden = self.hidden_states(x)  # its mask leaves the padding out of the loss
        return linear_crossentropy(y, hidden, ops.transpose(self.embedding.embeddings)), None


def make_sentences(count, rng):
    """Runs of every seventh word, of varying length and padded with 0, and their next words."""
    tokens = 1 + (rng.integers(500, size=(count, 1)) + 7 * np.arange(STEPS + 1)) % 500
    real = np.arange(STEPS) < rng.integers(8, STEPS + 1, (count, 1))
    return (tokens[:, :-1] * real).astype("int32"), (tokens[:, 1:] * real).astype("int32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps only")
    sentences, epochs = (8, 1) if parser.parse_args().quick else (1024, 4)
    keras.utils.set_random_seed(0)
    x, y = make_sentences(sentences, np.random.default_rng(0))

    model = LanguageModel()
    model.compile(keras.optimizers.Adam(0.02), jit_compile=keras.backend.backend() != "torch")
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=2)
    guess = model.predict(np.array([[10, 17, 24]], "int32"), verbose=0)[0, -1].argmax()
    print(f"After 10, 17, 24 comes {guess}.")


if __name__ == "__main__":
    main()

"""distilgpt2 under LoRA, as KerasHub compiles it."""

import this  # The Zen of Python is a text that every machine has.

import keras
import keras_hub
import numpy as np
import pytest

from safelayers import Guard, SafeLayersError, check

PRESET = "hf://distilbert/distilgpt2"


@pytest.fixture(scope="module")
def data():
    lines = "".join(this.d.get(x, x) for x in this.s).splitlines()[2:18]
    prepare = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(PRESET, sequence_length=16)
    return keras.tree.map_structure(keras.ops.convert_to_numpy, prepare(lines))


def with_lora():
    keras.utils.set_random_seed(0)
    model = keras_hub.models.GPT2CausalLM.from_preset(PRESET, preprocessor=None)
    model.backbone.enable_lora(4)
    model.compile(optimizer=keras.optimizers.Adam(3e-3))
    return model


def test_a_guard_changes_no_number_and_names_a_bad_token(data):
    x, y, weights = data
    options = {"sample_weight": weights, "batch_size": 8, "epochs": 3, "shuffle": False}
    stock = with_lora().fit(x, y, verbose=0, **options).history
    model = with_lora()
    guarded = model.fit(x, y, callbacks=[Guard()], verbose=0, **options).history
    assert guarded.keys() == stock.keys()
    np.testing.assert_allclose(guarded["loss"], stock["loss"], rtol=1e-3)
    assert guarded["loss"][-1] < guarded["loss"][0]
    with pytest.raises(SafeLayersError) as caught:
        model.fit(x | {"token_ids": x["token_ids"] + 1}, y, verbose=0, **options)
    assert caught.value.code == "embedding_range"


def test_check_finds_that_it_cannot_see_ahead(data):
    x, y, weights = data
    report = check(with_lora(), x, y, 8, sample_weight=weights, verbose=False, seconds=None)
    assert report.ok, report
    assert not report.findings, report
    assert "future_leak" in report.passed

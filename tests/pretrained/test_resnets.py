"""The thresholds of `check`, on real ResNets and real images."""

import functools
import gzip
import pathlib
import runpy
import sys

import keras
import keras_hub
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from safelayers import check
from safelayers.checks.rules import pretrained

# Debian's package dataset-fashion-mnist has these files. Zalando Research made the data set.
FASHION = pathlib.Path("/usr/share/datasets/fashion-mnist")
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
layers = keras.layers


def resized(images, size):
    each = (Image.fromarray(x).convert("RGB").resize((size, size), Image.BILINEAR) for x in images)
    return np.stack(list(each)).astype("float32")


def fashion(count, size=64):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), "uint8")
        for name in ("images-idx3", "labels-idx1")
    )
    return resized(images[16:].reshape(-1, 28, 28)[:count], size), labels[8:][:count]


def photos(size=64):
    corners, both = (
        np.random.default_rng(0).integers((127, 340), size=(16, 2)),
        load_sample_images(),
    )
    crops = (both.images[n % 2][a : a + 300, b : b + 300] for n, (a, b) in enumerate(corners))
    return resized(crops, size)


def normalised(x):
    return (x - MEAN) / SPREAD


DOMAINS = {
    "photos": photos,
    "large photos": lambda: photos(224),
    "grey photos": lambda: photos().mean(-1, keepdims=True).repeat(3, -1),
    "faint photos": lambda: 110 + photos() / 5,
    "dark photos": lambda: photos() / 6,
    "Fashion-MNIST": lambda: fashion(16)[0],
    "Fashion-MNIST on white": lambda: 255 - fashion(16)[0],
}
MISTAKES = {
    "raw": (lambda x: x, "error"),
    "not divided": (normalised, "error"),
    "divided afterwards": (lambda x: normalised(x / 255) / 255, "error"),
    "normalised twice": (lambda x: normalised(normalised(x / 255)), "warning"),
    "divided twice": (lambda x: normalised(x / 255 / 255), "warning"),
    "not normalised": (lambda x: x / 255, "warning"),
}


def load(name):
    return keras_hub.models.ResNetBackbone.from_preset(f"hf://timm/{name}.a1_in1k")


def classifier(base, rate=1e-3):
    inputs = keras.Input((None, None, 3))
    model = keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(base(inputs))))
    return compiled(model, rate)


def compiled(model, rate):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    return model


@functools.cache
def frozen(name):
    base = load(name)
    base.trainable = False
    return classifier(base)


@pytest.fixture
def findings(monkeypatch):
    rules = [getattr(pretrained, code) for code in (*pretrained.SCALE_CODES, "unfrozen_batch_norm")]
    monkeypatch.setattr("safelayers.checks.STAGES", {"pretrained": rules})

    def find(model, x, **planned):
        report = check(model, x, np.arange(len(x)) % 10, verbose=False, seconds=None, **planned)
        assert not report.raised, report
        return report.findings

    return find


@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_another_domain_is_no_fault(findings, name, domain):
    assert findings(frozen(name), normalised(DOMAINS[domain]() / 255)) == []


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("domain", ["photos", "Fashion-MNIST"])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_wrong_preparation_names_the_first_batch_norm(findings, name, domain, mistake):
    prepare, severity = MISTAKES[mistake]
    (finding,) = findings(frozen(name), prepare(DOMAINS[domain]()))
    assert (finding.code, finding.severity) == ("pretrained_inputs", severity)
    assert "'conv1_bn'" in finding.message


def test_unfreezing_batch_norm_is_a_finding_where_it_does_harm(findings):
    x, y = fashion(900)
    x, base = normalised(x / 255), load("resnet18")
    base.trainable = False
    model = classifier(base, 3e-3)
    model.fit(x[:600], y[:600], epochs=3, verbose=0)
    start, accuracy, codes = model.get_weights(), [], []
    base.trainable = True
    for size, is_unfrozen in (4, True), (8, True), (4, False):
        for layer in base.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.trainable = is_unfrozen
        compiled(model, 1e-4).set_weights(start)
        codes.append([finding.code for finding in findings(model, x, batch_size=size)])
        model.fit(x[:600], y[:600], batch_size=size, verbose=0)
        accuracy.append(model.evaluate(x[600:], y[600:], verbose=0)[1])
    assert codes == [["unfrozen_batch_norm"], ["unfrozen_batch_norm"], []]
    assert max(accuracy[:2]) < accuracy[2] - 0.2


def test_every_rule_passes_a_correct_fine_tuning():
    x, y = fashion(600)
    options = {"epochs": 5, "validation_split": 0.2, "verbose": False, "seconds": None}
    report = check(frozen("resnet18"), normalised(x / 255), y, **options)
    assert report.ok, report
    assert not report.findings, report


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fine_tuning.py", "--quick"])
    runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / "fine_tuning.py"))
    output = capsys.readouterr().out
    before, after = (float(line.split()[-1]) for line in output.splitlines()[-2:])
    assert "pretrained_inputs" in output
    assert after > max(before, 0.6)

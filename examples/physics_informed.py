"""Solves u'' = -pi^2 sin(pi x) on [-1, 1] with u(-1) = u(1) = 0. The solution is sin(pi x)."""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from matplotlib.figure import Figure

from safelayers import SafeModel, laplacian

OUTPUT = Path("logs/physics_informed")


@keras.saving.register_keras_serializable("examples")
class Poisson(SafeModel):
    def compute_step(self, x, y, sample_weight, training):
        residual = laplacian(self, x) + np.pi**2 * ops.sin(np.pi * x)
        ends = self(ops.convert_to_tensor([[-1.0], [1.0]]))
        return {"equation": ops.square(residual), "boundary": 10 * ops.mean(ends**2)}, None


def main(quick):
    keras.utils.set_random_seed(0)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    epochs, steps = (1, 2) if quick else (10, 300)
    points = np.random.default_rng(0).uniform(-1, 1, (64 * steps, 1)).astype("float32")

    x = keras.Input((1,))
    model = Poisson(x, layers.Dense(1)(layers.Dense(32, "tanh")(layers.Dense(32, "tanh")(x))))
    schedule = keras.optimizers.schedules.CosineDecay(1e-2, epochs * steps)
    model.compile(keras.optimizers.Adam(schedule), jit_compile=keras.backend.backend() != "torch")
    history = model.fit(points, batch_size=64, epochs=epochs, verbose=2).history

    model.save(OUTPUT / "model.keras")
    model = keras.models.load_model(OUTPUT / "model.keras")
    grid = np.linspace(-1, 1, 201, dtype="float32")[:, None]
    found, exact = model.predict(grid, verbose=0), np.sin(np.pi * grid)
    print(f"Maximum error of the reloaded model: {np.abs(found - exact).max():.1e}")

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    solution, terms = figure.subplots(1, 2)
    solution.plot(grid, exact, linewidth=5, alpha=0.3, label="sin(pi x)")
    solution.plot(grid, found, label="network")
    solution.set(xlabel="x", ylabel="u")
    solution.legend()
    for name in "equation", "boundary":
        terms.semilogy(range(1, epochs + 1), history[name], label=name)
    terms.set(xlabel="epoch", ylabel="loss")
    terms.legend()
    figure.savefig(OUTPUT / "solution.png")
    print(f"The plot is in {OUTPUT / 'solution.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    main(parser.parse_args().quick)

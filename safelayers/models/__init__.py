"""This package holds SafeModel, its steps, and gradients with respect to inputs."""

from safelayers.models.adversarial import fgsm, loss_gradient
from safelayers.models.gradients import gradient, jacobian, laplacian
from safelayers.models.safe_model import SafeModel

__all__ = ["SafeModel", "fgsm", "gradient", "jacobian", "laplacian", "loss_gradient"]

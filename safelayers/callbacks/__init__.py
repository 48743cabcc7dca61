"""Keras callbacks."""

from safelayers.callbacks.guard import Guard
from safelayers.callbacks.image_summary import ImageSummary

__all__ = ["Guard", "ImageSummary"]

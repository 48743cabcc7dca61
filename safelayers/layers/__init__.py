"""Keras layers."""

from safelayers.layers.augment import Augment
from safelayers.layers.ctc_decoder import CTCDecoder
from safelayers.layers.image_tap import ImageTap
from safelayers.layers.keep_mask import KeepMask
from safelayers.layers.reshape import SafeReshape
from safelayers.layers.sequence_mask import SequenceMask

__all__ = ["Augment", "CTCDecoder", "ImageTap", "KeepMask", "SafeReshape", "SequenceMask"]

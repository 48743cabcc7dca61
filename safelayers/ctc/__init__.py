"""This package holds connectionist temporal classification: labels, the loss, decoding and
alignment.
"""

from safelayers.ctc.alignment import ctc_align
from safelayers.ctc.alphabet import Alphabet
from safelayers.ctc.decoding import ctc_decode
from safelayers.ctc.loss import ctc_loss
from safelayers.ctc.sparse import ctc_inputs, dense_to_sparse
from safelayers.ctc.words import Word, ctc_words

__all__ = [
    "Alphabet",
    "Word",
    "ctc_align",
    "ctc_decode",
    "ctc_inputs",
    "ctc_loss",
    "ctc_words",
    "dense_to_sparse",
]

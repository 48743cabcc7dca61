"""This module pads ragged labels with -1 before Keras pads them with 0, which is a class."""

from typing import Any

from safelayers.ctc.transcripts import PAD
from safelayers.frameworks import Loss, tree
from safelayers.frameworks.dataset_steps import is_dataset
from safelayers.inputs import structures
from safelayers.inputs.ragged import fill_rows, has_gaps, loses_its_lengths


def takes_transcripts(loss: Any) -> bool:
    return isinstance(loss, Loss) and loss.takes_transcripts


def losses_at(loss: Any, path: structures.Path) -> list[Any]:
    """Return the compiled losses that may get the labels at `path`."""
    try:
        return tree.flatten(structures.at(loss, path))
    except (TypeError, LookupError):
        return tree.flatten(loss)


def _at_risk(loss: Any, y: Any) -> list[structures.Path]:
    """Return the paths of the ragged labels that go to one of our losses, and so need -1.

    Keras's own losses expect Keras's own padding. Only CTC takes a sparse tensor for ragged.
    """
    if isinstance(y, list) and y and not hasattr(y[0], "shape"):
        return []
    return [
        path
        for path, part in structures.leaves(y)
        if has_gaps(part)
        and any(
            takes_transcripts(x) or (isinstance(x, Loss) and loses_its_lengths(part))
            for x in losses_at(loss, path)
        )
    ]


def _filled(y: Any, paths: list[structures.Path]) -> Any:
    new = {path: fill_rows(structures.at(y, path), PAD) for path in paths}
    return structures.replaced(y, new) if new else y


def padded(loss: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Return the `x` and `y` of `fit` or `evaluate`, with ragged labels padded to suit `loss`."""
    if not is_dataset(x):
        return x, _filled(y, _at_risk(loss, y))
    spec = x.element_spec
    paths = _at_risk(loss, spec[1]) if isinstance(spec, tuple) and len(spec) in (2, 3) else []
    return (x.map(lambda x, y, *rest: (x, _filled(y, paths), *rest)) if paths else x), y


def padded_data(loss: Any, data: Any) -> Any:
    """Pad the labels of `validation_data`, which `fit` reads before it calls `evaluate`."""
    if isinstance(data, tuple | list) and len(data) > 1:
        return (*padded(loss, *data[:2]), *data[2:])
    return padded(loss, data, None)[0]

"""`predict` and `export` drop the mask, so an output with a `CTCLoss` gets blanks as padding."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safelayers.ctc.marking import with_certain_blanks
from safelayers.frameworks import KerasModel, get_mask, introspection, native, set_mask, tree
from safelayers.inputs import structures
from safelayers.models.ragged_labels import takes_transcripts
from safelayers.reading.broadcasting import fits

_FILE = "ctc_outputs.json"


def save_settings(model: KerasModel, folder: str) -> None:
    """Save the losses' settings, so that `load_model(compile=False)` predicts the same."""
    if settings := _settings(model):
        Path(folder, _FILE).write_text(json.dumps(settings))


def load_settings(model: KerasModel, folder: str | None) -> None:
    if folder is not None and Path(folder, _FILE).exists():
        vars(model)["_safelayers_ctc"] = Path(folder, _FILE).read_text()


def _settings(model: KerasModel) -> list[Any]:
    """Return the path, the blank and the `from_logits` of each compiled CTC loss."""
    if not (loss := getattr(model, "loss", None)):
        return json.loads(vars(model).get("_safelayers_ctc", "[]"))
    found = [(path, x) for path, x in structures.leaves(loss) if takes_transcripts(x)]
    return [(path, x.blank, x.from_logits) for path, x in found]


def _scored(model: KerasModel, outputs: Any, path: structures.Path) -> list[Any]:
    """Return the outputs that Keras would hand to the loss at `path`."""
    flat, names = tree.flatten(outputs), list(getattr(model, "output_names", None) or [])
    if not path:  # A user's own step may give the loss any one of several outputs.
        by_hand = introspection.overrides(model, "compute_step", "compute_loss", "train_step")
        return [] if by_hand and len(flat) > 1 else flat
    if isinstance(path[0], str) and not isinstance(outputs, Mapping):
        return [flat[names.index(path[0])]] if path[0] in names else []
    if isinstance(path[0], int) and not isinstance(outputs, list | tuple):
        return flat[path[0] : path[0] + 1]
    try:
        return tree.flatten(structures.at(outputs, path))
    except (TypeError, LookupError):
        return []


@native.uncompiled
def with_blank_padding(model: KerasModel, outputs: Any) -> Any:
    new = {}
    for path, blank, from_logits in _settings(model):
        for output in _scored(model, outputs, path):
            mask, shape = get_mask(output), tuple(getattr(output, "shape", ()))
            if mask is not None and len(shape) == 3 and fits(tuple(mask.shape), shape[:2]):
                new[id(output)] = with_certain_blanks(output, mask, blank, from_logits)
                set_mask(new[id(output)], mask)
    return tree.map_structure(lambda x: new.get(id(x), x), outputs) if new else outputs

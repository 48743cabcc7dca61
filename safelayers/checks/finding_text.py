"""This module describes layers and exceptions for the text of a finding."""

import re

from safelayers.errors import SafeLayersError, without_code
from safelayers.frameworks import KerasLayer


def describe(layer: KerasLayer) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def summarize_error(failure: BaseException) -> str:
    """Return an exception's own words, without the stack and the arguments that Keras adds."""
    text = re.sub(r"\x1b\[\d+m|\u200b", "", without_code(str(failure)))
    text = re.split(r"(?:Call a|A)rguments received by|\[\[\{\{node", text)[0]
    text = re.sub(
        r'(?m)^\s*File ".*\n.*\n(?:\s*[~^]+\n)?|in user code:|Detected at node.*', "", text
    )
    text = " ".join(text.split())
    text = text if len(text) <= 700 else f"{text[:200]} ... {text[-480:]}"
    kind = "" if isinstance(failure, SafeLayersError) else f"{type(failure).__name__}: "
    return kind + text.removeprefix(kind)


def cause_and_fix(failure: BaseException) -> tuple[str, str]:
    """Split an error of ours into its cause and its last sentence, which is the fix.

    The cause may be empty.
    """
    *cause, fix = re.split(r"(?<=\.) (?=[A-Z])", summarize_error(failure))
    return " ".join(cause), fix

"""The one exception type."""

import re

from safelayers.codes import CODES

_CODE_LINE = re.compile(rf"\nError code: ({'|'.join(CODES)})\b")


class SafeLayersError(ValueError):
    """Every error of safelayers: what was received, what was expected and what to change.

    `code` names the kind of fault, as the findings of `check` do. If you may mean what is refused,
    the message ends with the `Guard(allow=...)` that accepts it.

    Examples:
        >>> AutoCrossentropy()([3], [[2.0, -1.0, 0.5]])
        Traceback (most recent call last):
        safelayers.SafeLayersError: AutoCrossentropy got the label 3, but the model has 3 ...
        Error code: label_range
    """

    __module__ = "safelayers"
    # Without this, autograph turns a ValueError's subclass into a StagingError.
    ag_pass_through = True

    def __init__(
        self, message: str, code: str | None = None, *, location: str = "", way_out: bool = False
    ) -> None:
        """`way_out` says that the refusal gives way if its code is allowed."""
        lines = [message]
        if code is not None and not _CODE_LINE.search(message):  # It may quote an error of ours.
            lines += [f"Error code: {code}", location]
            if way_out and CODES[code].can_be_allowed:
                lines.append(_way_out(code))
        super().__init__("\n".join(filter(None, lines)))

    @property
    def code(self) -> str | None:
        """The name of this kind of error, such as "label_range"."""
        # Keras and tf.data make a new error from the text of ours, so the text carries the code.
        found = _CODE_LINE.search(str(self))
        return found[1] if found else None

    @property
    def has_way_out(self) -> bool:
        """Tell whether `Guard(allow=[code])` would lift this refusal."""
        return _way_out(self.code) in str(self)


def _way_out(code: str | None) -> str:
    return f'If this is meant, pass callbacks=[Guard(allow=["{code}"])].'


def without_code(text: str) -> str:
    """Return the cause and the fix in an error's text, without the lines that follow them."""
    return _CODE_LINE.split(text)[0]

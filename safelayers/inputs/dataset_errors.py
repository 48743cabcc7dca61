"""Our messages on their way out of `tf.data`, which turns them into errors of its own."""

import re

DATASET_MARK = "SafeLayersError: "


def dataset_message(text: str) -> str | None:
    """Extract our message from an error of `tf.data`, which quotes it with C's escapes."""
    found = re.search(rf"assertion failed: \[{DATASET_MARK}(.*)\]", text)
    if found is None:
        return None
    return found[1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")

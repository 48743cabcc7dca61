"""These hooks add the codes, the examples and the changelog to the site."""

import re
import runpy
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
CODES_PAGE = ROOT / "docs" / "reference" / "codes.md"
_INTRODUCTION = """\
<!-- `make docs` writes this page from safelayers/codes.py. Edit that file. -->

# Codes

Every error of safelayers has a code, and so has every finding of [`check`](check.md).

If a code can be allowed and you mean what it refuses, pass `callbacks=[Guard(allow=["the_code"])]`
to `fit` or `check`. Not every error with such a code can be allowed, and the last line of its
message says if it can. [Allowing what you mean](faults.md#allowing-what-you-mean) has the details.
"""


def codes_page():
    # Importing the package would load Keras and a backend, which the site does not need.
    topics = runpy.run_path(str(ROOT / "safelayers" / "codes.py"))["BY_TOPIC"]
    blocks = [_INTRODUCTION.strip()]
    for topic, codes in topics.items():
        blocks.append(f"## {topic}")
        for name, code in codes.items():
            in_check = " or ".join(code.severities) or "no rule of its own, but it may quote this"
            items = [
                f"**Symptom:** {code.symptom}",
                f"**Fix:** {code.fix}",
                f"**Can be allowed:** {'yes' if code.can_be_allowed else 'no'}",
                f"**In `check`:** {in_check}",
            ]
            wrapped = (
                textwrap.fill(f"- {x}", 100, subsequent_indent="  ", break_on_hyphens=False)
                for x in items
            )
            blocks += [f"### `{name}`", "\n".join(wrapped)]
    return "\n\n".join(blocks) + "\n"


def on_pre_build(config):
    # `mkdocs serve` builds again whenever a page is written, so an equal text is not written.
    if not CODES_PAGE.exists() or CODES_PAGE.read_text() != codes_page():
        CODES_PAGE.write_text(codes_page())


def on_files(files, config):
    from mkdocs.structure.files import File

    pages = {"changelog.md": (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")}
    rows = []
    for path in sorted((ROOT / "examples").glob("*.py")):
        source = path.read_text()
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{source}```\n"
        summary = source.split('"""')[1].split("\n\n")[0].replace("\n", " ").strip()
        rows.append(f"| [`{path.name}`]({path.stem}.md) | {summary} |\n")
    pages["examples/index.md"] = (
        "# Examples\n\nThese are whole programs to copy. They lie in the folder `examples`.\n\n"
        f"| Program | What it does |\n|---|---|\n{''.join(rows)}"
    )
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """Turn a link to a file in `examples/` into one to its page."""
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", markdown)

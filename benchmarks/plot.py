"""Draws `docs/benchmarks.png` from the tables in `docs/benchmarks.md`."""

from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def column(heading):
    """`{backend: {shape: value}}` from the table that has this column."""
    table = next(block for block in PAGE.read_text().split("\n\n") if f"| {heading} |" in block)
    header, _, *rows = ([c.strip() for c in line.split("|")[1:]] for line in table.splitlines())
    values = {}
    for row in rows:
        values.setdefault(row[1], {})[row[0]] = float(row[header.index(heading)].split()[0])
    return values


def main():
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {
        "Fastest peer": "CTC: speed / fastest peer",
        "Speed / stock": "Crossentropy: speed / stock",
    }
    for axes, (heading, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for offset, (backend, values) in zip((-0.2, 0.2), column(heading).items(), strict=True):
            places = [i + offset for i in range(len(values))]
            axes.bar_label(axes.barh(places, values.values(), 0.4, label=backend), padding=2)
        axes.set_yticks(range(len(values)), values)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set(title=title, xmargin=0.15, ylim=(len(values) - 0.5, -0.5))
    figure.axes[1].legend(loc="lower right")
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()

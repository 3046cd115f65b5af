"""The README's chart, from what `loadtests.in_process --json` wrote for each data set."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

_OURS = {"Maskwell": "#3056d3", "Maskwell, shrunk": "#14297a"}
_PEERS_COLOUR = "#aab2c0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("results", nargs="+", metavar="TITLE=FILE")
    parser.add_argument(
        "--scores",
        nargs="+",
        metavar="UNCHANGED[,SHRUNK]",
        help="for each file, from `maskwell evaluate`, as the timed sample is too small to score",
    )
    arguments = parser.parse_args()
    panels = {}
    for title, _, path in (each.partition("=") for each in arguments.results):
        panels[title] = json.loads(Path(path).read_text())
    first, *others = panels.values()
    routes = [x for x in first if " on " not in x and all(x in rates for rates in others)]
    colours = [_OURS.get(name, _PEERS_COLOUR) for name in routes]

    figure, plots = plt.subplots(
        1, len(panels), figsize=(10, 2.6), sharey=True, squeeze=False, layout="constrained"
    )
    given = arguments.scores or [""] * len(panels)
    for plot, (title, rates), scores in zip(plots[0], panels.items(), given, strict=True):
        notes = {x: f" (scores {y})" for x, y in zip(_OURS, scores.split(","), strict=False) if y}
        labels = [f"{rates[x]:.{int(rates[x] < 100)}f}{notes.get(x, '')}" for x in routes]
        bars = plot.barh(routes, [rates[name] for name in routes], color=colours)
        plot.bar_label(bars, labels, padding=3)
        width = (1.85 if notes else 1.18) * max(rates.values())  # with room for the labels
        plot.set(xticks=[], xlim=(0, width), ylim=(len(routes) - 0.4, -0.6))
        plot.set_title(f"{title}, inputs/s", loc="left", fontsize=10)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(arguments.output, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()

"""The README's chart, from what `loadtests.in_process --json` wrote for each data set."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

_COLOURS = {True: "#3056d3", False: "#aab2c0"}  # by whether the route is ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("results", nargs="+", metavar="TITLE=FILE")
    arguments = parser.parse_args()
    panels = {}
    for title, _, path in (each.partition("=") for each in arguments.results):
        panels[title] = json.loads(Path(path).read_text())
    first, *others = panels.values()
    routes = [x for x in first if " on " not in x and all(x in rates for rates in others)]

    figure, plots = plt.subplots(
        1, len(panels), figsize=(10, 2.6), sharey=True, squeeze=False, layout="constrained"
    )
    for plot, (title, rates) in zip(plots[0], panels.items(), strict=True):
        colours = [_COLOURS[name == "Maskwell"] for name in routes]
        bars = plot.barh(routes, [rates[name] for name in routes], color=colours)
        plot.bar_label(bars, fmt=lambda rate: f"{rate:.{int(rate < 100)}f}", padding=3)
        plot.set(xticks=[], xlim=(0, 1.18 * max(rates.values())), ylim=(len(routes) - 0.4, -0.6))
        plot.set_title(f"{title}, inputs/s", loc="left", fontsize=10)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(arguments.output, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()

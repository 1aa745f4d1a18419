"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PEER = "mini-sglang"
BARS = {
    "Replique": ("Replique, deterministic", "#1f6fb2"),
    "baseline": ("the same engine on cuBLAS and stock FlashInfer", "#b8bec4"),
}


def read_table() -> list[dict[str, str]]:
    table = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    names, _, *rows = (
        line.replace(",", "").strip("| ").split(" | ") for line in table.splitlines()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "replique"})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for shift, (column, (label, color)) in zip((-0.2, 0.2), BARS.items(), strict=True):
        ratios = [float(row[column]) / float(row[PEER]) for row in rows]
        places = [index + shift for index in range(len(rows))]
        axes.bar_label(axes.bar(places, ratios, 0.38, label=label, color=color), fmt="%.2f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set(ylabel=f"speed over {PEER}'s", ylim=(0, 1.45))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

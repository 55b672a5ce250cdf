"""The bar chart of speedups in the README."""

from pathlib import Path

from benchmarks.harness import Result


def draw_chart(results: list[Result], title: str, output_path: Path) -> None:
    """Write a bar for each of `results` to the SVG file `output_path`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "eco", "font.size": 9}):
        figure = Figure(figsize=(8, 0.6 + 0.45 * len(results)), layout="constrained")
        axes = figure.add_subplot(title=f"Times as fast as the peer ({title})", xticks=[])
        names = [f"{result.workload}\nagainst {result.peer}" for result in results]
        bars = axes.barh(names, [result.speedup for result in results], color="#2a7f62")
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(output_path, metadata={"Date": None})

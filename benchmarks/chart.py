"""Draws docs/cpu.svg from the CPU table in docs/performance.md, so that the two cannot disagree."""

from __future__ import annotations

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
SERIES = {"embedded PoCL": "#2f6fd6", "Debian's PoCL": "#d9730d"}
LEFT, TOP, ROW, BAR, UNIT = 160, 56, 36, 13, 180


def ratios(page: str) -> dict[str, dict[str, float]]:
    """For each driver, each model's speed over its fastest peer's."""
    found = {}
    for driver in SERIES:
        table = re.search(rf"\| {driver} \|.*?\n\n", page, re.DOTALL)
        assert table, f"docs/performance.md has no table for {driver}"
        header, _, *rows = (
            [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table[0].strip().splitlines()
        )
        found[driver] = {row[0]: float(row[header.index("over fastest")].rstrip("×")) for row in rows}
    return found


def drawing(series: dict[str, dict[str, float]]) -> str:
    models = list(next(iter(series.values())))
    width = LEFT + round(UNIT * max(max(each.values()) for each in series.values())) + 60
    bottom = TOP + ROW * len(models)
    shapes = [
        f'<rect width="{width}" height="{bottom + 30}" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Speed over the fastest of ONNX Runtime, OpenVINO and LiteRT</text>',
    ]
    for place, (driver, colour) in enumerate(SERIES.items()):
        shapes.append(f'<rect x="{LEFT + 140 * place}" y="31" width="11" height="11" fill="{colour}"/>')
        shapes.append(f'<text x="{LEFT + 140 * place + 16}" y="41">{driver}</text>')
        for row, model in enumerate(models):
            y, length = TOP + ROW * row + BAR * place, round(UNIT * series[driver][model])
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + max(length, UNIT) + 5}" y="{y + 10}">{series[driver][model]:.2f}×</text>')
    for row, model in enumerate(models):
        shapes.append(f'<text x="{LEFT - 8}" y="{TOP + ROW * row + BAR + 4}" text-anchor="end">{model}</text>')
    shapes.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    shapes.append(f'<text x="{LEFT + UNIT}" y="{bottom + 14}" text-anchor="middle">the fastest peer</text>')
    size = f'width="{width}" height="{bottom + 30}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "cpu.svg").write_text(drawing(ratios((DOCS / "performance.md").read_text("utf-8"))), "utf-8")

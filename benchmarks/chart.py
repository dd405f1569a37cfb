"""Draws the table that headline.py prints as an SVG bar chart: `python benchmarks/chart.py < table > chart.svg`."""

import re
import sys
from html import escape

LABELS, BARS, ROW, MARGIN = 430, 300, 26, 12  # pixels
STYLE = "font: 13px sans-serif"


def ratios(table):
    """Each row's label and ratio, but for the one against a copy, which is a limit and no peer."""
    rows = [line.replace("`", "").strip("|").split("|") for line in table.splitlines() if re.search(r"× \(", line)]
    return [
        (f"{work.strip()}, against {peer.strip()}", float(ratio.split("×")[0]))
        for work, peer, _, _, ratio in rows
        if "copy" not in peer
    ]


def svg(rows):
    unit, bottom = BARS / max(ratio for _, ratio in rows), MARGIN + ROW * len(rows)
    width, height = LABELS + BARS + 60, bottom + ROW + MARGIN
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" style="{STYLE}">'
    yield f'<rect width="{width}" height="{height}" fill="white"/>'
    for index, (label, ratio) in enumerate(rows):
        top = MARGIN + ROW * index
        yield f'<text x="{LABELS - 8}" y="{top + 15}" text-anchor="end">{escape(label)}</text>'
        yield f'<rect x="{LABELS}" y="{top}" width="{unit * ratio:.0f}" height="{ROW - 6}" fill="#3b7dd8"/>'
        yield f'<text x="{LABELS + unit * ratio + 6:.0f}" y="{top + 15}">{ratio}×</text>'
    yield f'<path d="M{LABELS + unit:.0f} {MARGIN - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>'
    yield f'<text x="{LABELS + unit:.0f}" y="{bottom + 16}" text-anchor="middle">the peer\'s speed</text>'
    yield "</svg>"


if __name__ == "__main__":
    print(*svg(ratios(sys.stdin.read())), sep="\n")

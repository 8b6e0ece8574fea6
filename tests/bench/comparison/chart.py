"""The results as an SVG bar chart: a column for each model, and a group for each measure."""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from tests.bench.comparison.measures import CISTERN, ENGINE_TITLES, MEASURES, Kind
from tests.bench.comparison.models import TITLES
from tests.bench.comparison.results import Cell, Results
from tests.bench.comparison.table import format_figure

_COLOURS = dict(zip(ENGINE_TITLES, ["#0969da", "#e08a3c", "#8c959f", "#c9d1d9"], strict=True))
_INK, _FAINT_INK = "#1f2328", "#59636e"
_MARGIN, _LABEL_WIDTH, _COLUMN_WIDTH, _LONGEST_BAR = 16, 190, 280, 225
_BAR_PITCH, _GROUP_GAP = 12, 12


def svg(results: Results) -> str:
    cells = results.cells()
    models = [model for model in TITLES if any(cell.model == model for cell in cells)]
    lefts = {model: _MARGIN + _LABEL_WIDTH + i * _COLUMN_WIDTH for i, model in enumerate(models)}
    engines = [name for name in ENGINE_TITLES if any(cell.figure(name) for cell in cells)]
    shapes = [*_legend(engines)]
    shapes += [_text(left, 54, TITLES[model], bold=True) for model, left in lefts.items()]
    top = 64
    for measure in MEASURES.values():
        if group := [cell for cell in cells if cell.measure is measure]:
            shown = [name for name in engines if any(cell.figure(name) for cell in group)]
            unit = "less is better" if measure.kind is Kind.START else "tokens a second"
            shapes.append(_text(_MARGIN, top + 10, measure.title))
            shapes.append(_text(_MARGIN, top + 23, unit, size=10, colour=_FAINT_INK))
            for cell in group:
                shapes += _bars(cell, shown, lefts[cell.model], top)
            top += max(len(shown), 2) * _BAR_PITCH + _GROUP_GAP
    shapes.append(_text(_MARGIN, top + 8, results.machine, size=10, colour=_FAINT_INK))
    width, height = _MARGIN + _LABEL_WIDTH + len(models) * _COLUMN_WIDTH, top + 8 + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif">',
            "<title>Cistern's speed beside other engines'</title>",
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _legend(engines: list[str]) -> Iterator[str]:
    for i, engine in enumerate(engines):
        left = _MARGIN + 100 * i
        yield _bar(left, _MARGIN, 10, engine)
        yield _text(left + 15, _MARGIN + 9, ENGINE_TITLES[engine])


def _bars(cell: Cell, engines: list[str], left: int, top: int) -> Iterator[str]:
    largest = max(cell.figure(engine) or 0 for engine in engines)
    for i, engine in enumerate(engines):
        if figure := cell.figure(engine):
            y, length = top + i * _BAR_PITCH, round(_LONGEST_BAR * figure / largest)
            label = format_figure(cell.measure.kind, figure)
            yield _bar(left, y, length, engine)
            yield _text(left + length + 4, y + 9, label, size=10, bold=engine == CISTERN)


def _bar(x: int, y: int, length: int, engine: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="10" fill="{_COLOURS[engine]}"/>'


def _text(x: int, y: int, text: str, size: int = 12, colour: str = _INK, bold: bool = False) -> str:
    style = f'font-size="{size}" fill="{colour}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'

"""The results as Markdown."""

from collections.abc import Iterator, Sequence

from tests.bench.comparison.measures import CISTERN, ENGINE_TITLES, Bar, Kind
from tests.bench.comparison.models import TITLES
from tests.bench.comparison.results import Cell, Results

_PEERS = [engine for engine in ENGINE_TITLES if engine != CISTERN]
_VERDICTS = {True: "met", False: "**missed**", None: "not judged"}
_CEILINGS = {
    "read_gb_per_s": ("Read bandwidth", "GB/s"),
    "fp32_gflop_per_s": ("Multiply-add rate in fp32", "GFLOP/s"),
}


def format_figure(kind: Kind, figure: float) -> str:
    if kind is Kind.START:
        return f"{figure:.2f} s"
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"


def markdown(results: Results) -> str:
    cells = results.cells()
    lines = []
    for model, title in TITLES.items():
        if rows := [_row(cell, results) for cell in cells if cell.model == model]:
            header = [title, *ENGINE_TITLES.values(), "Of the ceiling", "Rounds", "Bar", "Verdict"]
            alignment = ["---", *["--:"] * (len(header) - 3), "---", "---"]
            lines += [f"| {' | '.join(row)} |" for row in [header, alignment, *rows]] + [""]
    return "\n".join([*lines, *_notes(cells, results)])


def _row(cell: Cell, results: Results) -> list[str]:
    def entry(engine: str) -> str:
        if engine not in cell.measure.engines:
            return "n/a"
        if (figure := cell.figure(engine)) is None:
            return "not run" if engine in results.peers else "absent"
        text = format_figure(cell.measure.kind, figure)
        return text if engine == CISTERN else f"{text} ({cell.lead(engine):.2f}×)"

    share = f"{cell.share():.0%}" if cell.share() else ""
    if cell.matrix_share():
        share += f" ({cell.matrix_share():.0%})"
    # Some rounds may have left a peer out.
    counts = {len(cell.rounds), *(len(cell.leads(peer)) for peer in _PEERS)} - {0}
    rounds = str(max(counts)) if len(counts) == 1 else f"{min(counts)} to {max(counts)}"
    verdict = _VERDICTS[cell.meets_bar()]
    entries = map(entry, ENGINE_TITLES)
    return [cell.measure.title, *entries, share, rounds, _describe(cell.measure.bar), verdict]


def _describe(bar: Bar) -> str:
    parts = [f"{bar.share:.0%}"] if bar.share else []
    if len(bar.leads) == len(_PEERS) and set(bar.leads.values()) == {1}:
        parts.append("ahead of all")
    else:
        parts += [
            f"{'ahead of' if lead == 1 else f'{lead:g}×'} {ENGINE_TITLES[peer]}"
            for peer, lead in bar.leads.items()
        ]
    text = " and ".join(parts)
    if bar.enough_share:
        text += f", or {bar.enough_share:.0%}"
    if bar.enough_seconds:
        text += f", or under {bar.enough_seconds:g} s"
    return text


def _notes(cells: Sequence[Cell], results: Results) -> Iterator[str]:
    yield "Figures are tokens a second. After a peer's is how many times as fast Cistern was."
    yield "Prefill's share in brackets gives no credit for attention.\n"
    if results.scale != 1:
        yield f"- **Lengths were scaled by {results.scale:g}, so these figures do not count.**"
    yield f"- Machine: {results.machine}."
    rounds = [each for cell in cells for each in cell.rounds]
    for key, (title, unit) in _CEILINGS.items():
        if rates := [each.machine[key] for each in rounds if each.machine]:
            yield f"- {title}: {min(rates):.0f} to {max(rates):.0f} {unit}."
    yield f"- Cistern: {', '.join(sorted({each.build for each in rounds}))}."
    for peer in _PEERS:
        yield f"- {ENGINE_TITLES[peer]}: {results.peers.get(peer, 'absent')}."
        users: dict[str, list[str]] = {}
        for cell in cells:
            if setting := cell.setting(peer):
                users.setdefault(setting, []).append(f"{cell.model} {cell.measure.name}")
        yield from (f"  - {setting}: {', '.join(names)}" for setting, names in users.items())

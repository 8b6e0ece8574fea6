"""The results as Markdown."""

from collections.abc import Iterator, Sequence

from tests.bench.comparison.measures import CISTERN, ENGINE_TITLES, Bar, Kind
from tests.bench.comparison.models import TITLES
from tests.bench.comparison.results import Cell, Results

_PEERS = [engine for engine in ENGINE_TITLES if engine != CISTERN]
_VERDICTS = {True: "met", False: "MISSED", None: "not judged"}
_CEILINGS = {
    "read_gb_per_s": ("Read bandwidth", "GB/s"),
    "fp32_gflop_per_s": ("Multiply-add rate in fp32", "GFLOP/s"),
    "bf16_gflop_per_s": ("Multiply-add rate in AVX-512 BF16", "GFLOP/s"),
}


def format_figure(kind: Kind, figure: float) -> str:
    if kind is Kind.START:
        return f"{figure:.2f} s"
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"


def markdown(results: Results) -> str:
    cells = results.cells()
    peers = [peer for peer in _PEERS if peer in results.peers]
    lines = []
    for model, title in TITLES.items():
        if rows := [_row(cell, peers) for cell in cells if cell.model == model]:
            names = [ENGINE_TITLES[engine] for engine in (CISTERN, *peers)]
            header = [title, *names, "Cistern's speed-up", "Of the ceiling", "Rounds"]
            alignment = ["---", *["--:"] * (len(header) - 1)]
            lines += [f"| {' | '.join(row)} |" for row in [header, alignment, *rows]] + [""]
    return "\n".join([*lines, *_notes(cells, results)])


def verdicts(results: Results) -> Iterator[str]:
    for cell in results.cells():
        verdict = _VERDICTS[cell.meets_bar()]
        yield f"{cell.model} {cell.measure.name}: {verdict} ({_describe(cell.bar)})"


def _row(cell: Cell, peers: Sequence[str]) -> list[str]:
    def entry(engine: str) -> str:
        if engine not in cell.measure.engines:
            return "n/a"
        figure = cell.figure(engine)
        return "not run" if figure is None else format_figure(cell.measure.kind, figure)

    leads = ", ".join(f"{lead:.2f}×" for lead in map(cell.lead, peers) if lead)
    share = f"{cell.share():.0%}" if cell.share() else ""
    if cell.matrix_share():
        share += f" ({cell.matrix_share():.0%})"
    # Some rounds may have left a peer out.
    counts = {len(cell.rounds), *(len(cell.leads(peer)) for peer in _PEERS)} - {0}
    rounds = str(max(counts)) if len(counts) == 1 else f"{min(counts)} to {max(counts)}"
    return [cell.measure.title, *map(entry, (CISTERN, *peers)), leads, share, rounds]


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
    yield "Figures are tokens a second. The speed-ups are over each peer, in order."
    yield "Prefill's share in brackets gives no credit for attention.\n"
    if results.scale != 1:
        yield f"- **Lengths were scaled by {results.scale:g}, so these figures do not count.**"
    yield f"- Machine: {results.machine}."
    rounds = [each for cell in cells for each in cell.rounds]
    for key, (title, unit) in _CEILINGS.items():
        if rates := [each.machine[key] for each in rounds if key in each.machine]:
            yield f"- {title}: {min(rates):.0f} to {max(rates):.0f} {unit}."
    yield f"- Cistern: {', '.join(sorted({each.build for each in rounds}))}."
    for peer in _PEERS:
        yield f"- {ENGINE_TITLES[peer]}: {results.peers.get(peer, 'absent')}."
        users: dict[str, list[str]] = {}
        for cell in cells:
            if setting := cell.setting(peer):
                users.setdefault(setting, []).append(f"{cell.model} {cell.measure.name}")
        yield from (f"  - {setting}: {', '.join(names)}" for setting, names in users.items())

"""Takes the measurements, one engine at a time."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tests.bench.comparison.chats import Chats
from tests.bench.comparison.engine import Engine
from tests.bench.comparison.measures import CISTERN, LLAMA_CPP, MEASURES, Kind, Load, Measure, speed
from tests.bench.comparison.models import Model
from tests.bench.comparison.results import Results, Round
from tests.bench.comparison.workload import ComparisonError, RandomWords, Workload

_TRIAL_SCALE = 1 / 4
_HOPELESS = 1.3  # A setting so many times slower than another gets no further pass.
_WARM_UP_SCALE = 1 / 32
_WARM_UP_SEED = 0  # Rounds count from 1.


class Runner:
    """Adds one model's rounds to `results`."""

    def __init__(
        self,
        build_dir: Path,
        model: Model,
        engines: Mapping[str, Engine],
        results: Results,
        trial_passes: int,
    ) -> None:
        self._trial_passes = trial_passes
        self._build_dir = build_dir
        self._model = model
        self._engines = engines
        self._results = results
        versions = {name: engine.version(model) for name, engine in engines.items()}
        self._build = versions.pop(CISTERN)
        for peer, version in versions.items():
            if (earlier := results.peers.setdefault(peer, version)) != version:
                raise ComparisonError(f"{peer} was {earlier}, not {version}: give other --results")

    def run_round(self, measure: Measure) -> None:
        key = self._model.name, measure.name, self._build
        number = 1 + sum((r.model, r.measure, r.build) == key for r in self._results.rounds)
        result = Round(*key, seed=number)
        names = [name for name in measure.engines if name in self._engines]
        if self._model.gguf:
            names = [
                name for name in names if name in (CISTERN, LLAMA_CPP, *measure.gguf_bar.leads)
            ]
        result.settings = {name: self._fastest_setting(name, measure) for name in names}
        warm_up, work = self._workloads(measure, measure.load_for(self._model.name), result.seed)
        for name in names if number % 2 else reversed(names):
            if name == CISTERN:
                self._measure_ceilings(work, result)
            timing = self._engines[name].time(result.settings[name], warm_up, work)
            result.figures[name] = work.figure(timing)
        self._results.rounds.append(result)
        self._say(f"{measure.name}, round {number}", result.figures)

    def _fastest_setting(self, name: str, measure: Measure) -> str:
        settings = self._engines[name].settings(self._model, measure.load)
        if measure.settings_from and len(settings) > 1:
            chosen = self._fastest_setting(name, MEASURES[measure.settings_from])
            weights = chosen.partition(", ")[0]
            settings = [setting for setting in settings if setting.startswith(weights)]
        if len(settings) == 1:
            return settings[0]
        key = f"{self._model.name} {measure.name} {name}"
        if key not in self._results.trials:
            self._results.trials[key] = self._trial(self._engines[name], measure, settings)
            self._say(f"{measure.name}, trial of {name}", self._results.trials[key])
        figures = self._results.trials[key]
        return max(figures, key=lambda setting: speed(measure.kind, figures[setting]))

    def _trial(self, engine: Engine, measure: Measure, settings: list[str]) -> dict[str, float]:
        """Each setting's best figure on a smaller load, or on a whole prefill."""
        # Which attention is the faster depends on a prompt's length.
        load = measure.load.scaled(1 if measure.kind is Kind.PREFILL else _TRIAL_SCALE)
        if measure.is_slow:  # What is left to choose is the cache's layout, where length matters.
            load = replace(measure.load, requests=measure.load.streams)
        warm_up, work = self._workloads(measure, load, seed=1)
        speeds = dict.fromkeys(settings, 0.0)
        for _ in range(1 if measure.is_slow else self._trial_passes):
            for setting in settings:
                figure = work.figure(engine.time(setting, warm_up, work))
                speeds[setting] = max(speeds[setting], speed(measure.kind, figure))
            best = max(speeds.values())
            settings = [each for each in reversed(settings) if speeds[each] * _HOPELESS > best]
        return {setting: speed(measure.kind, value) for setting, value in speeds.items()}

    def _workloads(self, measure: Measure, load: Load, seed: int) -> tuple[Workload, Workload]:
        """A warm-up, and the work to time."""
        cistern = self._build_dir / "bin" / "cistern"
        load = load.scaled(self._results.scale)
        short = load.scaled(_WARM_UP_SCALE)
        if measure.kind is Kind.CHATS:
            return Chats(self._model, short), Chats(self._model, load)
        return (
            RandomWords(cistern, self._model, measure.kind, short, _WARM_UP_SEED),
            RandomWords(cistern, self._model, measure.kind, load, seed),
        )

    def _measure_ceilings(self, work: Workload, result: Round) -> None:
        # A prefill in integers has no ceiling here.
        if work.kind is not Kind.DECODE and (work.kind is not Kind.PREFILL or self._model.gguf):
            return
        program = self._build_dir / "test-bin" / "machine_ceilings"
        result.machine = json.loads(subprocess.check_output([program]))
        if work.kind is Kind.DECODE:
            result.ceiling = result.machine["read_gb_per_s"] * 1e9 / self._model.weight_bytes
        else:
            rates = (result.machine.get(f"{each}_gflop_per_s", 0) for each in ("fp32", "bf16"))
            flops, matrices = max(rates) * 1e9, self._model.matrix_flops()
            result.ceiling = flops / (matrices + self._model.attention_flops(len(work.prompts[0])))
            result.matrix_ceiling = flops / matrices

    def _say(self, what: str, figures: Mapping[str, float]) -> None:
        listed = "; ".join(f"{name} {figure:.4g}" for name, figure in figures.items())
        print(f"{self._model.name} {what}: {listed}", file=sys.stderr)

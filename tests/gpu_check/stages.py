"""The stages, most telling first. Their code is named, not imported: most of it needs packages."""

from collections.abc import Sequence
from dataclasses import dataclass

from tests.gpu_check.machine import OP_BENCH, OP_SUITE, PRODUCT

QUICK = "quick"


@dataclass(frozen=True)
class Stage:
    name: str
    description: str
    entry: str  # "module:function" here. It takes `arguments` and a Machine, and yields Checks.
    arguments: tuple[str, ...] = ()
    programs: tuple[str, ...] = PRODUCT  # What it runs, in the build folder.
    quick_seconds: float = 0  # Its deadline in `quick`, so that a hang leaves time for the rest.
    baseline_of: str = ""  # The stage whose rates are divided by this one's.


def _accuracy(short_name: str, dtype: str, quick_seconds: float = 0) -> Stage:
    description = (
        f"Logprobs on random {short_name} weights, against transformers in fp32. The largest and "
        f"the mean error must each be within twice transformers' own in {short_name}."
    )
    name, entry = f"accuracy/{short_name}", "checks.accuracy:run_accuracy"
    return Stage(name, description, entry, (dtype,), quick_seconds=quick_seconds)


def _sanitizer(tool: str, finds: str) -> Stage:
    description = f"The op suite under compute-sanitizer, which looks for {finds}."
    return Stage(
        f"sanitizer/{tool}", description, "checks.op_suite:run_sanitizer", (tool,), OP_SUITE
    )


def _report(name: str, workload: str, load: str, quick_seconds: float = 0) -> Stage:
    description, entry = f"Memory against the plan, under {load}.", "checks.memory:run_report"
    return Stage(f"reports/{name}", description, entry, (workload,), quick_seconds=quick_seconds)


STAGES = [
    Stage(
        "ops",
        "Every op against float64, and the PTX that the kernels use.",
        "checks.op_suite:run_ops",
        programs=OP_SUITE,
        quick_seconds=120,
    ),
    Stage(
        "op-times",
        "Each op's time, and its ceiling's as a share of that. Passed means measured.",
        "checks.op_times:run_op_times",
        programs=(OP_BENCH,),
        quick_seconds=60,
    ),
    _accuracy("bf16", "bfloat16", quick_seconds=150),
    Stage(
        "benchmark/cistern",
        "Llama-3.1-8B's shape with random bf16 weights, served over HTTP. Its memory must stay "
        "within the plan. Speed has no bar: passed means measured.",
        "checks.benchmark:run_benchmark",
        programs=(*PRODUCT, OP_BENCH),
        quick_seconds=200,
    ),
    Stage(
        "benchmark/pytorch",
        "The same weights and cases in PyTorch alone, as CUDA graphs with no server.",
        "checks.baseline:run_baseline",
        programs=(OP_BENCH,),
        quick_seconds=200,
        baseline_of="benchmark/cistern",
    ),
    Stage(
        "same-bits/graphs",
        "CUDA graphs against `--enforce-eager`.",
        "checks.same_bits:run_graphs",
        quick_seconds=90,
    ),
    Stage(
        "sleep",
        "Sleep gives the KV pool back, and Wake changes no answer.",
        "checks.memory:run_sleep",
        quick_seconds=60,
    ),
    _report("batches", "growing_batches", "ten batches, each longer", quick_seconds=90),
    Stage(
        "same-bits/batch-invariant",
        "With `--batch-invariant`, against each request alone without graphs.",
        "checks.same_bits:run_batch_invariant",
        quick_seconds=90,
    ),
    _accuracy("f16", "float16"),
    _report("silence", "one_request_then_silence", "one request and then silence"),
    _report("conversations", "conversations_then_flush", "many conversations and then a flush"),
    _report("streams", "serial_streams", "many streams, one after another"),
    Stage(
        "reports/long-prompts",
        "Memory against the plan while long prompts are scored, and their logprobs.",
        "checks.memory:run_long_prompts",
    ),
    Stage(
        "two-gpus",
        "A model split over two GPUs: its logprobs and memory, and what must not change its bits.",
        "checks.two_gpus:run_two_gpus",
    ),
    _sanitizer("memcheck", "accesses out of bounds or misaligned"),
    _sanitizer("racecheck", "races in shared memory"),
]


def select(names: Sequence[str]) -> list[Stage]:
    """The stages with these names, in these groups or in `quick`, in the order asked for."""

    def matches(stage: Stage, name: str) -> bool:
        in_quick = name == QUICK and stage.quick_seconds > 0
        return in_quick or name in (stage.name, stage.name.split("/")[0])

    chosen = (stage for name in names for stage in STAGES if matches(stage, name))
    return list(dict.fromkeys(chosen if names else STAGES))


def programs_of(stages: Sequence[Stage]) -> list[str]:
    return list(dict.fromkeys(program for stage in stages for program in stage.programs))

"""The PyTorch models that Cistern is compared with must compute what transformers does."""

import pytest

from tests.e2e.models import TinyModel, random_tokens
from tests.gpu_check.cases import Mixed
from tests.gpu_check.large_model import write_checkpoint

MODEL = TinyModel(vocab_size=304, context=64)


def transformers_logits(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)
    return lambda tokens: model(tokens).logits


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """The benchmark's runner in fp32, and transformers on the same checkpoint."""
    import torch

    from tests.gpu_check.checks.baseline import Runner
    from tests.gpu_check.pytorch.torch_llama import TorchLlama

    torch.set_num_threads(1)
    torch.manual_seed(0)
    folder = write_checkpoint(MODEL, tmp_path_factory.mktemp("model"))
    llama = TorchLlama(MODEL, folder, pool_tokens=128, dtype=torch.float32, device="cpu")
    return Runner(llama, MODEL, "cpu", round_seconds=0), transformers_logits(folder)


@pytest.mark.parametrize("model", [TinyModel(), TinyModel(family="qwen2", tied=True)])
def test_plain_llama_agrees_with_transformers(tmp_path, model):
    import torch

    from tests.gpu_check.pytorch.plain_llama import PlainLlama

    tokens = torch.tensor([random_tokens(20, seed) for seed in range(2)])
    expected = transformers_logits(model.write(tmp_path))(tokens)
    llama = PlainLlama(tmp_path, "float32", "cpu")
    assert (llama.logits(llama.hidden(tokens)) - expected).abs().max() < 1e-4


def test_baseline_answers_a_mixed_load_as_transformers_does(baseline):
    from tests.gpu_check.pytorch.torch_batching import mixed_steps, spans_of

    runner, logits_of = baseline
    case = Mixed(streams=3, num_requests=10, prompt_lengths=(2, 7, 20), answer_lengths=range(1, 9))
    spans = spans_of(case)
    text = runner.random_text(spans[-1].end)
    prompts = [text[span.start : span.start + span.prompt_tokens].tolist() for span in spans]
    runner.record(text, list(mixed_steps(case)))()
    for span, prompt in zip(spans, prompts):
        tokens = text[span.start : span.end]
        greedy = logits_of(tokens[None, :-1])[0, len(prompt) - 1 :].argmax(-1)
        assert tokens.tolist() == prompt + greedy.tolist()


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_baseline_goes_on_from_its_cache_with_the_logits_of_transformers(
    baseline, monkeypatch, new_tokens
):
    from tests.gpu_check.pytorch import torch_llama
    from tests.gpu_check.pytorch.torch_attention import Group
    from tests.gpu_check.pytorch.torch_batching import Step, uniform_step

    runner, logits_of = baseline
    text = runner.random_text(3 * 21)
    expected = logits_of(text.view(3, 21)[:, :20])
    past = 20 - new_tokens
    rows = [row for row in uniform_step(Group(3, 20, 20)).rows if row[1] < past]
    found = []
    monkeypatch.setattr(torch_llama, "sample", lambda logits, _: found.append(logits) or 0)
    for step in (Step((Group(3, past, past),), rows), uniform_step(Group(3, new_tokens, 20))):
        _, run = runner.bind(text.clone(), step)
        run()
    for logits, position in zip(found, (past - 1, 19), strict=True):
        assert (logits - expected[:, position]).abs().max() < 1e-4


def test_attention_that_is_fast_but_wrong_is_not_chosen(monkeypatch):
    import torch

    from tests.gpu_check.pytorch import torch_attention

    group = torch_attention.Group(sequences=2, new_tokens=6, context=6)
    kernels = {"wrong": lambda q, *_: q, **torch_attention.candidates(group)}
    monkeypatch.setattr(torch_attention, "candidates", lambda _: kernels)
    inputs = (torch.randn(2, 6, 4, 16), torch.randn(2, 6, 2, 16), torch.randn(2, 6, 2, 16), None)
    choice = torch_attention.choose(group, [inputs], round_seconds=0)
    assert choice.name == "flash" and "wrong is unusable (its relative error" in choice.trials


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    import torch

    from tests.gpu_check.pytorch.torch_llama import sample

    torch.manual_seed(0)
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, -1)
    shares = sample(logits, top_p=0.7).bincount(minlength=4) / len(logits)
    assert shares.tolist() == pytest.approx([0, 0.625, 0, 0.375], rel=0.03)

"""Each RPC, health, reflection and the refusals, as a gRPC client sees them."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tokenizers import Tokenizer

from tests.e2e.client import (
    BULKY,
    GREEDY,
    SMALL_WINDOW,
    Client,
    collect,
    error_of,
    pb,
    positions,
)
from tests.e2e.models import IM_END, TinyModel, random_tokens

REPOSITORY = Path(__file__).resolve().parents[3]
GENERATE = "/cistern.v1.InferenceService/Generate"
Health = health_pb2.HealthCheckResponse


@pytest.fixture
def client(tiny_server):
    yield tiny_server.client
    tiny_server.wait_until_idle()


@pytest.fixture(scope="module")
def tokenizer(tiny_model_dir):
    return Tokenizer.from_file(str(tiny_model_dir / "tokenizer.json"))


def refusal(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value.code(), caught.value.details()


def assert_names(field, refused):
    code, message = refused
    assert (code, message.split(":")[0]) == (StatusCode.INVALID_ARGUMENT, field), message


def test_text_tokens_and_chat_are_three_ways_to_give_one_prompt(client, tokenizer):
    text = "<|im_start|>user\nhello there<|im_end|>\n<|im_start|>assistant\n"
    tokens = tokenizer.encode(text).ids
    chat = pb.Chat(messages=[{"role": "user", "content": "hello there"}])
    assert client.tokenize(text) == client.tokenize(chat) == tokens
    choices = [client.generate(each, max_tokens=12, **GREEDY) for each in (text, tokens, chat)]
    assert choices[0] == choices[1] == choices[2]
    assert choices[0].text == tokenizer.decode(choices[0].tokens)
    assert (choices[0].usage.prompt_tokens, choices[0].usage.completion_tokens) == (len(tokens), 12)


def test_chat_can_end_without_a_new_turn_or_inside_the_last(client, tokenizer):
    messages = [{"role": "user", "content": "hi"}]
    closed = client.tokenize(pb.Chat(messages=messages, add_generation_prompt=False))
    unfinished = client.tokenize(pb.Chat(messages=messages, continue_final_message=True))
    assert closed == tokenizer.encode("<|im_start|>user\nhi<|im_end|>\n").ids
    assert unfinished == tokenizer.encode("<|im_start|>user\nhi").ids


def test_each_choice_has_its_index_and_only_the_first_part_has_the_id(client):
    parts = list(client.start("abc", n=3, seed=1, max_tokens=20, ignore_eos=True, request_id="x"))
    assert [part.request_id for part in parts] == ["x"] + [""] * (len(parts) - 1)
    choices = collect(parts)
    assert len({tuple(choice.tokens) for choice in choices}) == 3
    assert {(len(choice.tokens), choice.finish_reason) for choice in choices} == {(20, "length")}
    assert not any(choice.logprobs for choice in choices)


def test_last_part_says_what_stopped_the_choice(client):
    only_a = {"logit_bias": {ord("A"): 100}, "temperature": 0, "max_tokens": 9}
    by_string = client.generate("x", stop=["AAA"], include_stop_str_in_output=True, **only_a)
    assert (by_string.text, by_string.stop_reason) == ("AAA", "AAA")
    by_token = client.generate("x", stop_token_ids=[ord("A")], **only_a)
    assert (by_token.text, by_token.finish_reason, by_token.stop_reason) == ("", "stop", ord("A"))


def test_prompt_logprobs_come_first_in_bounded_parts_and_equal_the_score(client):
    prompt = random_tokens(1500, seed=1)
    parts = list(client.start(prompt, prompt_logprobs={"start": 7, "top": 20}, max_tokens=2, n=2))
    pieces = [part.prompt_logprobs for part in parts if part.HasField("prompt_logprobs")]
    assert all(part.HasField("prompt_logprobs") for part in parts[: len(pieces)])
    assert max(part.ByteSize() for part in parts) <= 16 * 1024
    assert [piece.start for piece in pieces[1:]] == [
        piece.start + len(piece.logprobs) for piece in pieces[:-1]
    ]
    score = client.score(prompt, start=7, top=20)
    assert positions(score.logprobs) == collect(parts)[0].prompt_logprobs
    assert [position.token_id for position in score.logprobs] == prompt[7:]
    assert score.sum == pytest.approx(math.fsum(each.logprob for each in score.logprobs))
    assert (score.start, pieces[0].start, score.usage.prompt_tokens) == (7, 7, 1500)


def test_score_of_one_token_is_empty(client):
    score = client.score([300])
    assert (score.start, list(score.logprobs), score.sum) == (1, [], 0)


def test_detokenize_undoes_a_long_tokenize(client, tokenizer):
    text = "naïve café 🌊<|im_end|>" * 5000
    tokens = client.tokenize(text)
    assert tokens == tokenizer.encode(text).ids
    assert client.inference.Detokenize(pb.DetokenizeRequest(token_ids=tokens)).text == text
    plain = pb.DetokenizeRequest(token_ids=[97, IM_END, 0xC3], skip_special_tokens=True)
    assert client.inference.Detokenize(plain).text == "a\ufffd"


def test_model_info_gives_the_model_and_its_limits(client):
    info = client.inference.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.name, info.model_type, info.has_chat_template) == ("tiny", "llama", True)
    assert (info.vocab_size, list(info.eos_token_ids)) == (TinyModel.vocab_size, [IM_END])
    assert info.max_model_len == info.kv_cache_tokens == TinyModel.context
    assert (info.block_size, info.max_request_bytes) == (16, 4 << 20)
    assert info.default_sampling.temperature == 1


def test_abort_ends_a_stream_by_the_id_that_the_server_gave_it(client, tiny_server):
    with Client(tiny_server.grpc_address, SMALL_WINDOW) as slow:
        call = slow.start("abc", **BULKY)
        request_id = next(call).request_id
        assert client.abort(request_id) == 1
        assert collect(call)[0].finish_reason == "abort"
    assert client.abort(request_id) == 0


def test_aborted_score_fails(client, tiny_server):
    request = pb.ScoreRequest(token_ids=random_tokens(2000, seed=2), request_id="scored")
    with tiny_server.frozen():
        call = client.inference.Score.future(request)
        tiny_server.wait_for_requests(1)
        assert client.abort("scored") == 1
    assert call.exception().code() == StatusCode.ABORTED


def test_status_is_the_same_as_over_http(client, tiny_server):
    client.generate(random_tokens(100, seed=3), max_tokens=2)
    expected = tiny_server.wait_until_idle()
    status = client.admin.GetStatus(pb.GetStatusRequest())
    assert status.state == pb.SERVER_STATE_SERVING
    assert status == pb.GetStatusResponse(**expected | {"state": status.state})
    assert client.flush_cache() == status.blocks.cached > 0


def test_health_follows_sleep_and_wake(serve):
    client = serve().client
    health = health_pb2_grpc.HealthStub(client.channel)
    request = health_pb2.HealthCheckRequest(service="cistern.v1.InferenceService")
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health.Check(request).status == Health.SERVING
    freed = client.sleep()
    assert next(watch).status == health.Check(request).status == Health.NOT_SERVING
    assert error_of(client.start("abc")).code() == StatusCode.UNAVAILABLE
    assert client.wake() == freed > 0
    assert next(watch).status == health.Check(request).status == Health.SERVING


def test_health_does_not_know_other_services(client):
    health = health_pb2_grpc.HealthStub(client.channel)
    request = health_pb2.HealthCheckRequest(service="other")
    assert refusal(health.Check, request)[0] == StatusCode.NOT_FOUND
    watch = health.Watch(request)
    assert next(watch).status == Health.SERVICE_UNKNOWN
    watch.cancel()


def test_reflection_is_enough_to_call_every_service(client):
    database = ProtoReflectionDescriptorDatabase(client.channel)
    pool = descriptor_pool.DescriptorPool(database)
    assert {pool.FindServiceByName(name).full_name for name in database.get_services()} == {
        "cistern.v1.AdminService",
        "cistern.v1.InferenceService",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
    }
    method = pool.FindMethodByName("cistern.v1.InferenceService.Generate")
    request = message_factory.GetMessageClass(method.input_type)(text="a", sampling={"n": 2})
    request.sampling.max_tokens = 1
    response = message_factory.GetMessageClass(method.output_type)
    call = client.channel.unary_stream(GENERATE, response_deserializer=response.FromString)
    assert {part.index for part in call(request.SerializeToString())} == {0, 1}


def test_reflection_v1_answers_each_request_of_a_stream_and_hides_the_worker(client):
    symbols = ["cistern.v1.AdminService.Sleep", "cistern.worker.v1.WorkerService", "nothing"]
    call = client.channel.stream_stream(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    requests = (reflection_pb2.ServerReflectionRequest(file_containing_symbol=s) for s in symbols)
    kinds = [reply.WhichOneof("message_response") for reply in call(requests)]
    assert kinds == ["file_descriptor_response", "error_response", "error_response"]


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("temperature", [math.nan, math.inf, -1]),
        ("top_p", [math.nan, 1.5]),
        ("min_p", [math.nan, -0.1]),
        ("repetition_penalty", [math.nan, 0]),
        ("presence_penalty", [math.nan, -math.inf]),
        ("frequency_penalty", [math.nan, 1e300]),
        ("logit_bias", [{5: math.nan}, {-1: 1}, {TinyModel.vocab_size: 1}]),
        ("top_k", [-2]),
        ("n", [0, -1, 2**31 - 1]),
        ("logprobs", [-1, 21]),
        ("max_tokens", [-1, 2**31 - 1]),
        ("min_tokens", [-1, 2**31 - 1]),
        ("stop", [[""], ["a"] * 1000]),
        ("stop_token_ids", [[-1], [2**31 - 1]]),
        ("request_id", ["a" * 1000]),
        ("cache_salt", ["a" * 1000]),
    ],
)
def test_value_out_of_range_is_refused_by_name(client, field, values):
    for value in values:
        assert_names(field, refusal(client.generate, "abc", **{field: value}))


def test_bad_prompt_is_refused_by_name(client):
    both = pb.ScoreRequest(text="a", token_ids=[1])
    assert_names("token_ids", refusal(client.inference.Score, both))
    for prompt in ("", [], [-1], [TinyModel.vocab_size], [1] * (TinyModel.context + 1), None):
        assert_names("prompt", refusal(client.generate, prompt))
    assert_names("messages", refusal(client.generate, pb.Chat()))
    assert_names("start", refusal(client.score, [1, 2], start=3))
    assert_names("top", refusal(client.score, [1, 2], top=21))
    assert_names("prompt_logprobs.top", refusal(client.generate, "a", prompt_logprobs={"top": -1}))
    detokenize = pb.DetokenizeRequest(token_ids=[-1])
    assert_names("token_ids", refusal(client.inference.Detokenize, detokenize))
    assert_names("request_id", refusal(client.abort, ""))


def test_invalid_utf8_is_refused_by_name_and_counted_without_protobufs_log(client, tiny_server):
    assert_names("prompt", refusal(client.generate, ""))
    rejected = tiny_server.metrics()("requests_rejected_total")
    assert_names("text", refusal(client.channel.unary_unary(GENERATE), b"\x0a\x02\xc3\x28"))
    abort = client.channel.unary_unary("/cistern.v1.InferenceService/Abort")
    assert_names("request_id", refusal(abort, b"\x0a\x01\xff"))
    assert tiny_server.metrics()("requests_rejected_total") == rejected + 1
    assert "UTF-8" not in tiny_server.log()


def test_calls_that_are_not_of_this_api_are_refused(client):
    channel = client.channel
    assert refusal(channel.unary_unary(GENERATE), b"\xff" * 9)[0] == StatusCode.INVALID_ARGUMENT
    assert refusal(channel.stream_unary(GENERATE), iter([]))[0] == StatusCode.INVALID_ARGUMENT
    assert refusal(channel.unary_unary(GENERATE + "s"), b"")[0] == StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("host", ["::1", "::ffff:127.0.0.1"])
def test_ipv6_peers_are_served(serve, host):
    try:
        socket.create_server((host, 0), family=socket.AF_INET6, dualstack_ipv6=True).close()
    except (OSError, ValueError):
        pytest.skip(f"this machine cannot listen on {host}")
    assert serve("--host", host).client.tokenize("a") == [97]


def test_examples_in_the_manual_run(real_server, tmp_path):
    examples = re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY / "docs/grpc.md").read_text(), re.S)
    examples = [example for example in examples if example[0] != "text"]  # grpcurl is not here.
    assert {language for language, _ in examples} == {"sh", "python"}
    (tmp_path / "proto").symlink_to(REPOSITORY / "proto")
    address = real_server.grpc_address
    commands = f"""
        cistern() {{ '{real_server.binary}' "$@" --server {address}; }}
        python() {{ '{sys.executable}' "$@"; }}
    """
    earlier_python = ""
    for language, code in examples:
        if language == "python":
            code = earlier_python = earlier_python + code
        shell = ["bash", "-euo", "pipefail", "-c", commands + code]
        python = [sys.executable, "-c", code.replace("127.0.0.1:50051", address)]
        output = subprocess.check_output(shell if language == "sh" else python, cwd=tmp_path)
        if "France" in code:
            assert b"Paris" in output

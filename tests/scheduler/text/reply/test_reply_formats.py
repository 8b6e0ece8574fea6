"""What a template writes is read back as it was given, and its grammar allows nothing else."""

import json
import re
import subprocess

import pytest
from tokenizers import Tokenizer

from tests.scheduler.text.chat.test_chat_parity import MODEL, load_reference, published_templates

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<|tool_call|>", "<|/tool_call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<start_function_call>", "<end_function_call>", "<escape>"),
]
END_OF_TURN = re.compile(r"(<\|(im_end|eot_id|end_of_text)\|>|</s>|<turn\|>|<\|tool_response>)\s*$")

# By the start of a template's name, in order. Any other template must get the fallback.
FORMATS = {
    r"qwen3_(\d|coder)|nemotron_3": "qwen3_xml",
    r"qwen2_5(?!_vl)|qwen3": "hermes",
    r"llama3_\d$": "llama3_json",
    r"mistral_(large|medium)": "mistral",
    r"phi4_mini": "phi4_mini_json",
    r"gemma4|diffusion_gemma": "gemma4",
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


def typed(name, **more):
    return {"type": name, "description": "A value.", **more}


TOOLS = [
    tool(
        "note",
        count=typed("integer"),
        digits=typed("string"),
        is_new=typed("boolean"),
        sizes=typed("array", items={"type": "number"}),
        text=typed("string"),
    ),
    tool("note.all"),
    tool("add", n=typed("integer")),
]
TEXT = ' Zürich 😀 "a" \\n {b: [1]}\n\t<b> & </function>\n'
NOTE = {"count": -3, "digits": "12", "is_new": True, "sizes": [0.5, 2], "text": TEXT}
CALLS = [("note", NOTE), ("note.all", {})]


def start_driver(build_dir, folder):
    command = [build_dir / "test-bin" / "reply_driver", folder, build_dir / "bin/cistern-grammar"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:

        def ask(template, **request):
            driver.stdin.write(json.dumps({"template": template, **request}).encode() + b"\n")
            driver.stdin.flush()
            answer = json.loads(driver.stdout.readline())
            assert "error" not in answer, answer
            return answer

        yield ask


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def ask_each(request, build_dir, hub_file, tmp_path_factory):
    """A model's markers may be special tokens, other added tokens, or ordinary text."""
    tokenizer = Tokenizer.from_file(str(hub_file(MODEL, "tokenizer.json")))
    if request.param == "special":
        tokenizer.add_special_tokens(MARKERS)
    elif request.param == "added":
        tokenizer.add_tokens(MARKERS)
    folder = tmp_path_factory.mktemp(request.param)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    yield from start_driver(build_dir, folder)


only_special = pytest.mark.parametrize("ask_each", ["special"], indirect=True)


@pytest.fixture(scope="module")
def reference(hub_file):
    hub_file(MODEL, "tokenizer_config.json")
    return load_reference(hub_file(MODEL, "tokenizer.json").parent)


def calls_in(parts):
    names = [text for kind, text in parts if kind == "call"]
    arguments = [json.loads(text) for kind, text in parts if kind == "arguments"]
    return list(zip(names, arguments, strict=True))


def render_reply(reference, template, calls):
    """The prompt, and what the template writes after it for a reply with these calls."""
    tool_calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    question = [{"role": "user", "content": "Note it."}]
    reply = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    settings = {"chat_template": template, "tools": TOOLS, "tokenize": False, "eos_token": "</s>"}
    settings["enable_thinking"] = True
    prompt = reference.apply_chat_template(question, add_generation_prompt=True, **settings)
    whole = reference.apply_chat_template(
        [*question, {**reply, "reasoning_content": "I will."}], **settings
    )
    while not whole.startswith(prompt):  # It may open reasoning that the whole chat leaves out.
        prompt = prompt[: prompt.rindex("<")]
    return prompt, END_OF_TURN.sub("", whole[len(prompt) :])


def check_round_trip(ask, reference, template, name):
    calls = CALLS[:1] if name == "llama3_json" else CALLS
    prompt, reply = render_reply(reference, template, calls)
    answer = ask(template, prompt=prompt, reply=reply, tools=TOOLS)
    assert calls_in(answer["parts"]) == calls
    others = [part for part in answer["parts"] if part[0] in ("reasoning", "answer")]
    assert others == ([["reasoning", "I will."]] if "I will." in reply else [])
    assert answer["is_allowed"], reply


@only_special
@pytest.mark.parametrize(
    "path", [each for each in published_templates() if "_training" not in str(each.id)]
)
def test_a_published_templates_calls_are_read_back_and_allowed(ask_each, reference, path):
    template = path.read_text()
    name = next((name for start, name in FORMATS.items() if re.match(start, path.stem)), None)
    assert ask_each(template) == {"format": name or "hermes", "is_fallback": name is None}
    if name not in (None, "phi4_mini_json"):  # Phi's template writes no calls.
        check_round_trip(ask_each, reference, template, name)


def template_with(text):
    """A template that shows tools, and has `text` in it."""
    return "{{ messages | length }}{{ tools | tojson }}{% raw %}" + text + "{% endraw %}"


JSON_CALL = '{"name": "NAME", "arguments": {"n": VALUE}}'

# For each format: a call, what joins two, what surrounds them, and what else its template has.
SPELLINGS = {
    "hermes": (f"<tool_call>\n{JSON_CALL}\n</tool_call>", "\n", "@", ""),
    "xml": (
        "<tool_call>\n<function=NAME>\n<parameter=n>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        "\n",
        "@",
        "",
    ),
    "llama": ('{"name": "NAME", "parameters": {"n": VALUE}}', None, "@", "<|end_header_id|>"),
    "mistral list": (JSON_CALL[:-1] + ', "id": "a1b2c3d4e"}', ", ", "[TOOL_CALLS] [@]", ""),
    "mistral args": ('[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]{"n": VALUE}', "", "@", ""),
    "granite": (JSON_CALL, ", ", "<|tool_call|>[@]", "<|tool_call|> followed by a JSON list"),
    "phi": (JSON_CALL, ", ", "<|tool_call|>[@]<|/tool_call|>", "<|tool|>[]<|/tool|>"),
    "gemma": ("<|tool_call>call:NAME{n:VALUE}<tool_call|>", "", "@", ""),
    "functiongemma": ("<start_function_call>call:NAME{n:VALUE}<end_function_call>", "", "@", ""),
}


@pytest.mark.parametrize(
    ("ask_each", "spelling"),
    [("special", spelling) for spelling in SPELLINGS]
    + [(kind, spelling) for kind in ("added", "spelled") for spelling in ("hermes", "gemma")],
    indirect=["ask_each"],
    scope="module",
)
def test_the_grammar_allows_what_the_request_asks_for_and_no_more(ask_each, spelling):
    call, between, around, sign = SPELLINGS[spelling]

    def write(*names, value="7"):
        calls = [call.replace("NAME", name).replace("VALUE", value) for name in names]
        return around.replace("@", (between or "").join(calls))

    template = template_with(sign + write("probe"))

    def ask(reply, **request):
        return ask_each(template, reply=reply, tools=TOOLS, **request)

    def allows(reply, **request):
        return ask(reply, read=False, **request)["is_allowed"]

    one = write("add")
    assert calls_in(ask(one)["parts"]) == [("add", {"n": 7})]
    for choice, takes_call, takes_text in [
        ("auto", True, True),
        ("none", False, True),
        ("required", True, False),
        ("add", True, False),
        ("note", False, False),
    ]:
        assert allows(one, tool_choice=choice) == takes_call, choice
        assert allows("Hello.", tool_choice=choice) == takes_text, choice
    assert not allows(write("other"))
    assert not allows(one[:-1])
    assert not allows(one + "\n" * 4)
    assert not allows(write("add", value="[1,2]"))

    assert allows(one, choices=["yes", "no"]) and allows("no", choices=["yes", "no"])
    assert not allows("Hello.", choices=["yes", "no"])
    if between is None:
        assert allows("<|python_tag|>" + one)
        return
    two = write("add", "add")
    assert calls_in(ask(two)["parts"]) == [("add", {"n": 7})] * 2
    assert allows(two) and allows(two, tool_choice="required") and allows("Let me see.\n" + one)
    assert not allows(two, parallel=False) and not allows(two, tool_choice="add")


@pytest.mark.parametrize(
    ("opener", "closer"),
    [("<think>", "</think>\n\n"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")],
)
def test_a_constraint_is_for_the_answer_and_a_budget_for_the_thinking(ask_each, opener, closer):
    def ask(reply, **request):
        return ask_each(template_with(opener), reply=reply, **request)

    thought = "one two three four"  # Four tokens.
    answer = ask(f"{opener}{thought}{closer}\n 12", regex=r"\n \d+")
    assert answer["parts"] == [["reasoning", thought], ["answer", "\n 12"]]
    assert answer["is_allowed"]
    assert ask("12", regex=r"\d+")["is_allowed"]
    assert not ask("12", regex=r"\d+", prompt=opener + "\n")["is_allowed"]
    assert not ask(f"{opener}{thought}{closer}twelve", regex=r"\d+")["is_allowed"]
    assert not ask(f"{opener}a{closer}12", regex=r"\d+", prompt=opener + closer)["is_allowed"]

    for start in ({"prompt": opener}, {}):
        reply = f"{'' if start else opener}{thought}{closer}Any text."
        assert ask(reply, budget=4, **start)["is_allowed"]
        assert not ask(reply, budget=3, **start)["is_allowed"]
    assert ask(f"{closer}Any text.", budget=0, prompt=opener)["is_allowed"]

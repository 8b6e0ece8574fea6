#include "scheduler/text/reply/syntax.h"

namespace cistern {
namespace {

constexpr CallSyntax kCallSyntaxes[] = {
    {.names = {"hermes", "granite4"},
     .sign = R"(<tool_call>{"name":"probe","arguments":{)",
     .open = "<tool_call>",
     .head = {"\n{\"name\": \""},
     .middle = {R"(", "arguments": )"},
     .close = {"}\n</tool_call>"}},

    {.names = {"qwen3_xml", "qwen3_coder"},
     .sign = "<tool_call><function=probe><parameter=",
     .open = "<tool_call>",
     .head = {"\n<function="},
     .middle = {">\n"},
     .close = {"\n</tool_call>"},
     .style = ArgumentStyle::kXml},

    {.names = {"llama3_json"},
     .sign = R"(<|end_header_id|>{"name":"probe","parameters":{)",
     .open = "<|python_tag|>",
     .head = {R"({"name": ")", R"({"type": "function", "name": ")"},
     .middle = {R"(", "parameters": )"},
     .close = {"}"},
     .may_be_bare = true,
     .stop_token = "<|eom_id|>"},

    {.names = {"mistral"},
     .sign = R"([TOOL_CALLS][{"name":"probe","arguments":{)",
     .open = "[TOOL_CALLS]",
     .head = {R"([{"name": ")", R"( [{"name": ")"},
     .middle = {R"(", "arguments": )"},
     .next = {R"(}, {"name": ")", R"(, "id": "#########"}, {"name": ")"},
     .close = {"}]", R"(, "id": "#########"}])"},
     .has_short_ids = true},

    {.names = {"mistral"},
     .sign = "[TOOL_CALLS]probe[",
     .open = "[TOOL_CALLS]",
     .middle = {"[ARGS]", "[CALL_ID]#########[ARGS]"},
     .has_short_ids = true},

    {.names = {"granite"},
     .sign = "<|tool_call|>followedbyaJSONlist",
     .prompt = ToolPrompt::kTemplateWithoutCalls,
     .open = "<|tool_call|>",
     .head = {R"([{"name": ")"},
     .middle = {R"(", "arguments": )"},
     .next = {R"(}, {"name": ")"},
     .close = {"}]"}},

    {.names = {"phi4_mini_json"},
     .sign = "<|tool|>[]<|/tool|>",
     .prompt = ToolPrompt::kSystemField,
     .open = "<|tool_call|>",
     .head = {R"([{"name": ")"},
     .middle = {R"(", "arguments": )"},
     .next = {R"(}, {"name": ")"},
     .close = {"}]<|/tool_call|>"}},

    {.names = {"gemma4"},
     .sign = "<|tool_call>call:probe{",
     .open = "<|tool_call>",
     .head = {"call:"},
     .close = {"<tool_call|>"},
     .style = ArgumentStyle::kGemma,
     .quote = R"(<|"|>)",
     .stop_token = "<|tool_response>"},

    {.names = {"functiongemma"},
     .sign = "<start_function_call>call:probe{",
     .open = "<start_function_call>",
     .head = {"call:"},
     .close = {"<end_function_call>"},
     .style = ArgumentStyle::kGemma,
     .quote = "<escape>",
     .stop_token = "<start_function_response>"},
};

constexpr ReasoningSyntax kReasoningSyntaxes[] = {
    {.names = {"qwen3", "deepseek_r1", "olmo3"},
     .open = "<think>",
     .close = "</think>",
     .gap = "\n\n"},
    {.names = {"mistral"}, .open = "[THINK]", .close = "[/THINK]"},
    {.names = {"gemma4"}, .open = "<|channel>thought", .close = "<channel|>"},
};

}  // namespace

std::span<const CallSyntax> CallSyntaxes() { return kCallSyntaxes; }

std::span<const ReasoningSyntax> ReasoningSyntaxes() { return kReasoningSyntaxes; }

}  // namespace cistern

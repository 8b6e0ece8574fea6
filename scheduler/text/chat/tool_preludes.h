// Jinja that runs before a model's template, and rewrites `messages` into what that template can
// write. So tools, calls and results that become text are rendered like the rest of the prompt:
// within the same limits, and with a client's bytes kept apart from the markers around them.
#pragma once

#include <string_view>

namespace cistern::preludes {

// The variables that they read beside `messages`.
inline constexpr const char* kToolsVariable = "tools_to_describe";
inline constexpr const char* kDefaultSystemVariable = "default_system_text";

// Each of these three defines how kCallsAsText writes one message's calls.
inline constexpr std::string_view kHermesCalls = R"(
{%- set calls_open, calls_separator, calls_close =
      '<tool_call>\n', '\n</tool_call>\n<tool_call>\n', '\n</tool_call>' -%})";

inline constexpr std::string_view kGraniteCalls = R"(
{%- set calls_open, calls_separator, calls_close = '<|tool_call|>[', ', ', ']' -%})";

inline constexpr std::string_view kPhiCalls = R"(
{%- set calls_open, calls_separator, calls_close = '<|tool_call|>[', ', ', ']<|/tool_call|>' -%})";

inline constexpr std::string_view kCallsAsText = R"(
{%- set rewritten = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message.tool_calls %}
    {%- set text %}
      {{- message.content + '\n' if message.content }}{{ calls_open }}
      {%- for call in message.tool_calls %}
        {%- set function = call.function | default(call) %}
        {{- {'name': function.name, 'arguments': function.arguments | default({})} | tojson }}
        {{- calls_close if loop.last else calls_separator }}
      {%- endfor %}
    {%- endset %}
    {%- set message = dict(message | items | rejectattr(0, 'eq', 'tool_calls'), content=text) %}
  {%- endif %}
  {%- set rewritten.messages = rewritten.messages + [message] %}
{%- endfor %}
{%- set messages = rewritten.messages -%})";

// A run of results, and a user's message after it, become one message, as many templates insist
// that the user and the assistant take turns.
inline constexpr std::string_view kResultsAsUserText = R"(
{%- set rewritten = namespace(messages=[]) %}
{%- for message in messages %}
  {%- set follows_result = not loop.first and loop.previtem.role == 'tool' %}
  {%- if message.role == 'tool' %}
    {%- set message = {'role': 'user',
                       'content': '<tool_response>\n' + message.content + '\n</tool_response>'} %}
  {%- endif %}
  {%- if follows_result and message.role == 'user' %}
    {%- set text = rewritten.messages[-1].content + '\n' + message.content %}
    {%- set rewritten.messages = rewritten.messages[:-1] + [dict(message, content=text)] %}
  {%- else %}
    {%- set rewritten.messages = rewritten.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = rewritten.messages -%})";

// The next two need this before them.
inline constexpr std::string_view kEnsureSystemMessage = R"(
{%- if tools_to_describe and messages[0].role not in ['system', 'developer'] %}
  {%- set messages = [{'role': 'system', 'content': default_system_text}] + messages %}
{%- endif -%})";

inline constexpr std::string_view kToolsAsSystemText = R"(
{%- if tools_to_describe %}
  {%- set text_with_tools %}
    {{- messages[0].content + '\n\n' if messages[0].content }}
    {{- '# Tools\n\nYou can call these functions:\n<tools>\n' }}
    {%- for tool in tools_to_describe %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>\n\n' }}
    {{- 'If a function helps to answer, reply with only a call in this format:\n' }}
    {{- '<tool_call>\n{"name": "function_name", "arguments": {"argument": "value"}}\n' }}
    {{- '</tool_call>' }}
  {%- endset %}
  {%- set messages = [dict(messages[0], content=text_with_tools)] + messages[1:] %}
{%- endif -%})";

inline constexpr std::string_view kToolsAsSystemField = R"(
{%- if tools_to_describe %}
  {%- set messages =
        [dict(messages[0], tools=tools_to_describe | map(attribute='function') | list | tojson)]
        + messages[1:] %}
{%- endif -%})";

// For a template that has no system role.
inline constexpr std::string_view kSystemInFirstUserText = R"(
{%- if messages[0].role == 'system' and messages[1:] and messages[1].role == 'user' %}
  {%- set messages = [dict(messages[1], content=messages[0].content + '\n\n' + messages[1].content)]
                     + messages[2:] %}
{%- elif messages[0].role == 'system' %}
  {%- set messages = [dict(messages[0], role='user')] + messages[1:] %}
{%- endif -%})";

// Mistral's older templates put the system message before the last user's text, and lose it when
// a result follows that text.
inline constexpr std::string_view kSystemInLastUserText = R"(
{%- set last_user = namespace(index=0) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last_user.index = loop.index0 %}{% endif %}
{%- endfor %}
{%- if messages[0].role == 'system' and messages[-1].role != 'user' and last_user.index %}
  {%- set messages = messages[1:last_user.index]
        + [dict(messages[last_user.index],
                content=messages[0].content + '\n\n' + messages[last_user.index].content)]
        + messages[last_user.index + 1:] %}
{%- endif -%})";

}  // namespace cistern::preludes

// Parses the input as a template and renders it. What follows a NUL byte is a message's content.
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/text/jinja/template.h"

namespace cistern::jinja {
namespace {

constexpr Limits kLimits{
    .max_text_bytes = 4 * kKiB, .max_live_bytes = 64 * kKiB, .max_steps = 5000};

Dict Variables(std::string_view content) {
  const Value call = Dict{{"name", "add"}, {"arguments", Dict{{"a", 1.5}, {"b", List{true, {}}}}}};
  const List messages{Dict{{"role", "system"}, {"content", " Été\n😀 "}},
                      Dict{{"role", "user"}, {"content", content}},
                      Dict{{"role", "assistant"}, {"tool_calls", List{call}}}};
  return {{"messages", messages}, {"s", content}, {"d", call}, {"low", INT64_MIN}};
}

void Fuzz(std::string_view input) {
  const std::string_view source = input.substr(0, input.find('\0'));
  const std::string_view content = input.substr(std::min(source.size() + 1, input.size()));
  const auto parsed = Template::Parse(source);
  const auto output =
      parsed.ok() ? (*parsed)->Render(Variables(content), kLimits) : parsed.status();
  if (!output.ok()) {
    CISTERN_CHECK(absl::IsInvalidArgument(output.status()) || absl::IsOutOfRange(output.status()));
    CISTERN_CHECK(IsValidUtf8(MessageOf(output.status())));
    return;
  }
  CISTERN_CHECK(IsValidUtf8(output->text));
  CISTERN_CHECK(std::ssize(output->text) <= kLimits.max_text_bytes);
  size_t end = 0;
  for (const ByteRange range : output->foreign) {
    CISTERN_CHECK(end <= range.begin && range.begin < range.end);
    end = range.end;
  }
  CISTERN_CHECK(end <= output->text.size());
}

}  // namespace
}  // namespace cistern::jinja

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::jinja::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}

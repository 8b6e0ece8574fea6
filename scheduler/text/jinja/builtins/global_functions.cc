#include <array>
#include <ctime>

#include "common/utf8.h"
#include "scheduler/text/jinja/access.h"
#include "scheduler/text/jinja/builtins/builtins.h"
#include "scheduler/text/jinja/operators.h"
#include "scheduler/text/jinja/print.h"

namespace cistern::jinja {
namespace {

template <Kind Result>
Value FromEntries(const Value& /*self*/, const Call& call) {
  if (call.positional.size() > 1) Fail("too many arguments for '{}'", call.name);
  Value dict = NewObject<DictObject>(call.budget, Result);
  for (const Value& source : call.positional) {
    const Value entries = source.is(Kind::kDict)
                              ? ItemsOf(call.budget, source.as_dict(), Kind::kList)
                              : Iterate(call.budget, source);
    for (const Value& entry : entries.as_list()) {
      call.budget.Spend(1);
      if (!IsListOrTuple(entry) || entry.as_list().size() != 2) Fail("'{}' needs pairs", call.name);
      Insert(call.budget, dict, entry.as_list()[0], entry.as_list()[1]);
    }
  }
  for (const auto& [key, value] : call.keywords) Insert(call.budget, dict, key, value);
  return dict;
}

Value Range(const Value& /*self*/, const Call& call) {
  constexpr int kMaxItems = 100'000;  // As in Jinja's sandbox.
  const auto [first, second, third] = call.Bind("start", "stop", "step");
  const bool has_start = call.positional.size() > 1;
  const __int128_t start = has_start ? call.Integer(first) : 0;
  const __int128_t stop = call.Integer(has_start ? second : first);
  const __int128_t step = call.IntegerOr(third, 1);
  if (step == 0) Fail("a range's step cannot be zero");
  const __int128_t count = step > 0 ? CeilDiv(stop - start, step) : CeilDiv(start - stop, -step);
  if (count > kMaxItems) FailLimit("a range has over {} items", kMaxItems);
  ListBuilder items(call.budget);
  items.Reserve(count > 0 ? static_cast<size_t>(count) : 0);
  for (int i = 0; i < count; ++i) items.Append(static_cast<int64_t>(start + i * step));
  return items.Finish();
}

Value RaiseException(const Value& /*self*/, const Call& call) {
  constexpr size_t kMaxMessageBytes = 1024;
  const auto [message] = call.Bind("message");
  const Value text = ToText(call.budget, message);
  throw Error{.message = std::string(Excerpt(text.as_string(), kMaxMessageBytes)), .raised = true};
}

Value StrftimeNow(const Value& /*self*/, const Call& call) {
  const auto [argument] = call.Bind("format");
  const std::string_view format = call.String(argument).as_string();
  std::array<char, 512> text{};
  if (format.size() > text.size() / 4) Fail("the format for 'strftime_now' is too long");
  call.budget.Spend(text.size() / 4);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const size_t size = std::strftime(text.data(), text.size(), std::string(format).c_str(), &local);
  return MakeText(call.budget, ToValidUtf8({text.data(), size}));
}

constexpr NamedBuiltin kFunctions[] = {
    {"dict", FromEntries<Kind::kDict>},  {"namespace", FromEntries<Kind::kNamespace>},
    {"raise_exception", RaiseException}, {"range", Range},
    {"strftime_now", StrftimeNow},
};

}  // namespace

std::span<const NamedBuiltin> GlobalFunctions() { return kFunctions; }

}  // namespace cistern::jinja

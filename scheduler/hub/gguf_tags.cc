#include "scheduler/hub/gguf_tags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <set>

#include "common/model/formats/file_formats.h"
#include "common/model/gguf/gguf_path.h"
#include "scheduler/hub/names.h"

namespace cistern {
namespace {

using Words = std::vector<std::string>;

constexpr size_t kMaxChoicesShown = 64;

// In upper case. An underscore is part of a word, as in "Q4_K_M".
Words WordsOfPath(const std::string& path) {
  return absl::StrSplit(absl::AsciiStrToUpper(path), absl::ByAnyChar("-./"));
}

bool StartsWithTypeName(std::string_view text) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"},
      [text](std::string_view type) {
        return text.starts_with(type) && text.size() > type.size() &&
               absl::ascii_isdigit(text[type.size()]);
      });
}

// The last name of a type in the path, which may follow an underscore, or else the path itself.
std::string TagOfPath(const std::string& path) {
  const Words words = WordsOfPath(path);
  for (auto word = words.rbegin(); word != words.rend(); ++word) {
    // Unsloth marks its own mixtures so, beside the usual ones of the same name.
    const bool is_marked = std::next(word) != words.rend() && *std::next(word) == "UD";
    for (size_t start = 0; start < word->size(); ++start) {
      const std::string_view rest = std::string_view(*word).substr(start);
      if ((start == 0 || (*word)[start - 1] == '_') && StartsWithTypeName(rest)) {
        return fmt::format("{}{}", is_marked ? "UD-" : "", rest);
      }
    }
  }
  return path;
}

bool MatchesTag(const std::string& path, const std::string& tag) {
  const Words words = WordsOfPath(path);
  return tag.empty() || TagOfPath(path) == absl::AsciiStrToUpper(tag) ||
         !std::ranges::search(words, WordsOfPath(tag)).empty();
}

// Whether `longer` is `shorter` with more words put in, such as "UD", "imat" or a part's number.
bool AddsWordsTo(const Words& shorter, const Words& longer) {
  size_t num_found = 0;
  for (const std::string& word : longer) {
    if (num_found < shorter.size() && word == shorter[num_found]) ++num_found;
  }
  return num_found == shorter.size() && longer.size() > shorter.size();
}

// The match of which all the others are variants, if there is one.
std::optional<std::string> PlainestOf(const std::vector<std::string>& matches) {
  const std::string& plainest = *std::ranges::min_element(
      matches, {}, [](const std::string& path) { return WordsOfPath(path).size(); });
  const Words words = WordsOfPath(plainest);
  for (const std::string& other : matches) {
    if (other != plainest && !AddsWordsTo(words, WordsOfPath(other))) return std::nullopt;
  }
  return plainest;
}

std::string ListChoices(const std::set<std::string>& choices) {
  const size_t num_shown = std::min(choices.size(), kMaxChoicesShown);
  return fmt::format("{}{}",
                     fmt::join(choices.begin(), std::next(choices.begin(), num_shown), ", "),
                     num_shown < choices.size() ? " and more" : "");
}

std::string ListTags(const std::vector<std::string>& models) {
  std::set<std::string> tags;
  for (const std::string& model : models) tags.insert(TagOfPath(model));
  return ListChoices(tags);
}

absl::StatusOr<std::string> ChooseModel(const std::vector<std::string>& models,
                                        const std::string& tag, std::string_view source_name) {
  if (models.empty()) return absl::NotFoundError(fmt::format("{} has no GGUF file", source_name));
  if (tag.empty() && models.size() > 1) {
    return absl::NotFoundError(
        fmt::format("{} has {} GGUF files; add one of these tags to its name, after a colon: {}",
                    source_name, models.size(), ListTags(models)));
  }
  if (std::ranges::count(models, tag) > 0) return tag;
  std::vector<std::string> matches;
  std::ranges::copy_if(models, std::back_inserter(matches),
                       [&](const std::string& model) { return MatchesTag(model, tag); });
  if (matches.empty()) {
    return absl::NotFoundError(fmt::format("{} has no GGUF file with the tag {} (its tags: {})",
                                           source_name, tag, ListTags(models)));
  }
  if (const std::optional<std::string> plainest = PlainestOf(matches)) return *plainest;
  return absl::NotFoundError(
      fmt::format("{} has {} GGUF files with the tag {}; give one of them as the tag: {}",
                  source_name, matches.size(), tag, ListChoices({matches.begin(), matches.end()})));
}

}  // namespace

bool HasOnlyGgufWeights(std::span<const std::string> names) {
  const auto has = [names](std::string_view name) { return std::ranges::count(names, name) > 0; };
  return !GgufModelsAmong(names).empty() && !has(kAdapterFile) &&
         std::ranges::none_of(kFileFormats, [&](const FileFormat* format) {
           return has(format->single_file) || has(format->index);
         });
}

absl::StatusOr<std::vector<std::string>> ChooseGgufFiles(std::span<const std::string> names,
                                                         const std::string& tag,
                                                         std::string_view source_name) {
  std::vector<std::string> models = GgufModelsAmong(names);
  std::erase_if(models, [](const std::string& model) { return !IsPathInRepository(model); });
  ASSIGN_OR_RETURN(const std::string first, ChooseModel(models, tag, source_name));
  const std::optional<GgufPartName> part = GgufPartName::Parse(first);
  if (!part) return std::vector{first};
  if (part->count > kMaxGgufParts) {
    return Invalid("{} has {} parts, and the most is {}", first, part->count, kMaxGgufParts);
  }
  std::vector<std::string> parts;
  for (int number = 1; number <= part->count; ++number) parts.push_back(part->NameOfPart(number));
  return parts;
}

}  // namespace cistern

#include "common/json_file.h"

#include <nlohmann/json.hpp>

#include "common/os/file.h"

namespace cistern {
namespace {

// Copying or printing a tree recurses, so its depth must be bounded.
constexpr int kMaxDepth = 64;

}  // namespace

absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text) {
  using Json = nlohmann::json;
  bool too_deep = false;
  const auto watch_depth = [&too_deep](int depth, Json::parse_event_t, Json&) {
    too_deep = too_deep || depth > kMaxDepth;
    return true;
  };
  try {
    Json json = Json::parse(text, watch_depth);
    if (too_deep) return Invalid("JSON is nested more than {} deep", kMaxDepth);
    if (!json.is_object()) return Invalid("expected a JSON object, found {}", json.type_name());
    return json;
  } catch (const Json::parse_error& error) {
    return Invalid("not valid JSON at byte {} of {}", error.byte, text.size());
  } catch (const Json::out_of_range&) {
    return Invalid("not valid JSON: a number is out of range");
  }
}

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<nlohmann::json> json = ParseJsonObject(text);
  if (!json.ok()) return WithContext(json.status(), path.string());
  return json;
}

}  // namespace cistern

#include "scheduler/batch/output/row_id.h"

#include <charconv>

#include "common/stable_hash.h"

namespace cistern {
namespace {

uint32_t ShortHash(std::string_view text) { return StableHash().Add(text).value() >> 32; }

// Parses and removes two hex digits for each byte of `number`.
template <typename Number>
bool TakeHex(std::string_view& text, Number& number) {
  const std::string_view digits = text.substr(0, 2 * sizeof(Number));
  text.remove_prefix(digits.size());
  const char* end = std::from_chars(digits.begin(), digits.end(), number, 16).ptr;
  return digits.size() == 2 * sizeof(Number) && end == digits.end();
}

}  // namespace

uint32_t HashOfModel(std::string_view model) { return ShortHash(model); }

uint32_t HashOfDefaults(IdVersion version, const RowDefaults& defaults, InputFormat format) {
  std::string given;
  if (defaults.max_tokens) given += fmt::format("max_tokens={};", *defaults.max_tokens);
  if (defaults.temperature) given += fmt::format("temperature={:.17g};", *defaults.temperature);
  // Row digests cannot show the format: a line of compact JSON hashes the same when read as text.
  if (version != IdVersion::kSampledWeights && format == InputFormat::kText) given += "text;";
  return ShortHash(given);
}

JobStamp JobStamp::Of(std::string_view model_identity, const RowDefaults& defaults,
                      InputFormat format) {
  return {.version = IdVersion::kAllWeights,
          .seed = defaults.job_seed,
          .model = HashOfModel(model_identity),
          .defaults = HashOfDefaults(IdVersion::kAllWeights, defaults, format)};
}

std::optional<RowId> RowId::Parse(std::string_view text) {
  if (!text.starts_with(kRowIdPrefix)) return std::nullopt;
  text.remove_prefix(kRowIdPrefix.size());
  if (!StartsWithIdVersion(text)) return std::nullopt;
  RowId id{.job = {.version = static_cast<IdVersion>(text.front())}};
  text.remove_prefix(1);
  const bool parsed = TakeHex(text, id.job.seed) && TakeHex(text, id.job.model) &&
                      TakeHex(text, id.job.defaults) && TakeHex(text, id.row_digest);
  return parsed && text.empty() ? std::optional(id) : std::nullopt;
}

std::string RowId::ToString() const {
  return fmt::format("{}{}{:016x}{:08x}{:08x}{:016x}", kRowIdPrefix, static_cast<char>(job.version),
                     job.seed, job.model, job.defaults, row_digest);
}

}  // namespace cistern

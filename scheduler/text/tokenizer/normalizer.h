#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/status.h"
#include "scheduler/text/tokenizer/metaspace.h"
#include "scheduler/text/tokenizer/normal_form.h"
#include "scheduler/text/tokenizer/pattern.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

// Rewrites a text before it is split into words. Immutable and thread-safe.
class Normalizer {
 public:
  struct Lowercase {};
  struct StripAccents {};
  struct Strip {
    bool left;
    bool right;
  };
  struct Prepend {
    std::string text;
    PrependScheme prefix = PrependScheme::kAlways;
  };
  struct Replace {
    Pattern pattern;
    std::string replacement;
  };
  using Step = std::variant<NormalForm, Lowercase, StripAccents, Strip, Prepend, Replace>;

  static absl::StatusOr<Normalizer> Read(const Setting& normalizer);
  static Normalizer ForSentencePiece(PrependScheme prefix);

  // Returns a view of `text` or of `storage`. Growing past MaxNormalizedBytes is OUT_OF_RANGE.
  absl::StatusOr<std::string_view> Apply(std::string_view text, std::string& storage,
                                         bool starts_text = true) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace cistern::tokenizer

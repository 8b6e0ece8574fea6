#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/stable_hash.h"
#include "scheduler/text/reply/json_copier.h"
#include "scheduler/text/reply/matchers.h"
#include "scheduler/text/reply/parameter_types.h"

namespace cistern {

// As JsonCopier, for a call's arguments in the XML style. A value is JSON if it reads as JSON of a
// type that its parameter may have, and otherwise a string.
class XmlCopier {
 public:
  // A value is held back while it may be either. One that is still JSON after this many bytes is
  // taken to be JSON.
  static constexpr size_t kMaxTrialBytes = 256;

  // `types` must outlive it. The object's opening brace is the caller's to write.
  XmlCopier(const ParameterTypes& types, std::string_view tool);

  // Returns false if the byte cannot continue the arguments. Feed no more after that.
  bool Feed(char byte, std::string& out);

  void Flush(std::string& out);

  bool is_whole() const { return state_ == State::kWhole; }

 private:
  enum class State : uint8_t { kTag, kKey, kBeforeValue, kTrial, kJson, kString, kWhole };

  void ExpectTag();
  bool FeedTag(char byte, std::string& out);
  void BeginValue(std::string& out);
  void FeedTrial(char byte, std::string& out);
  bool TrialHasAllowedType() const;
  void ReadTrialAsString(std::string& out);
  bool FeedJson(char byte, std::string& out);
  void FeedString(char byte, std::string& out);

  const ParameterTypes* parameter_types_;
  StableHash tool_;
  StableHash key_;
  JsonTypes types_ = kAnyType;
  State state_ = State::kTag;
  bool has_parameter_ = false;
  PhraseMatcher tag_;

  JsonCopier json_;
  bool is_after_json_ = false;
  std::string trial_;       // The value as it was written.
  std::string trial_copy_;  // The value as JSON.
  MarkerFinder end_of_string_;
};

}  // namespace cistern

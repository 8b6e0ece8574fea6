// Gives a model's weight table the quantised matrices of a safetensors checkpoint.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/model/families/family.h"
#include "common/model/input_file.h"
#include "common/model/quantized/quant_config.h"
#include "common/model/tensor_matcher.h"

namespace cistern {

// Before the weights are there: gives each part that `quant` says is quantised a tensor that has
// the right size and cannot be read.
absl::Status ExpectPacked(const QuantConfig& quant, const Family& family, Weight& weight);

// A head that is quantised is stored apart from the table, even if config.json says "tied".
absl::StatusOr<bool> ExpectsPackedHead(const QuantConfig& quant, const Family& family);

// Works beside a TensorMatcher, which gets all that is in plain numbers.
class PackedMatcher {
 public:
  PackedMatcher(const QuantConfig& quant, const Family& family, const Catalog& catalog,
                TensorMatcher& matcher)
      : quant_(quant), family_(family), catalog_(catalog), matcher_(matcher) {}

  // Whether the checkpoint has a head besides the table, and one of the two is quantised.
  bool HasHeadOfItsOwn() const;

  // Returns false, and does nothing, if the checkpoint does not have the part quantised.
  absl::StatusOr<bool> Claim(const Weight& weight, WeightPart& part);

  // Takes what quantisers add and Cistern has no use for. Call it after every part is claimed.
  absl::Status SkipExtras(std::vector<std::string>& notices);

 private:
  absl::StatusOr<std::shared_ptr<const QuantizedTensor>> ClaimModule(const Weight& weight,
                                                                     const WeightPart& part);

  const QuantConfig& quant_;
  const Family& family_;
  const Catalog& catalog_;
  TensorMatcher& matcher_;
  std::vector<InputFile> files_;  // Opened for the first quantised module.
  std::map<std::string, std::shared_ptr<const QuantizedTensor>> modules_;
};

}  // namespace cistern

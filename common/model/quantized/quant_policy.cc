#include "common/model/quantized/quant_policy.h"

#include <algorithm>
#include <cstdlib>

namespace cistern {
namespace {

// The steps and the scale add 0.31 bits to each weight, or 0.56 to one of kInt6. A scale in bf16
// has the range of any checkpoint, and the steps make up for its few digits.
constexpr QuantFormat WithSteps(CodeType code) {
  return {.code = code, .span = 256, .scale_type = DType::kBf16, .has_steps = true};
}

bool IsOverVocabulary(const Weight& weight) {
  return weight.role == WeightRole::kEmbedding || weight.role == WeightRole::kHead;
}

// These layers' MLPs have by far the largest outputs. Some must cancel the huge values that a
// text's first token has carried since an early layer.
bool IsInLastLayers(const ModelSpec& spec, const Weight& weight) {
  return weight.layer >= spec.num_layers() - (spec.num_layers() / 12);
}

// A bit more divides a matrix's squared error by four, so the wider codes go where an error costs
// the most for each weight.
CodeType Int4CodeFor(const ModelSpec& spec, const Weight& weight, const WeightPart& part) {
  // The head's errors reach the logits directly. A table that is only looked up needs less.
  if (IsOverVocabulary(weight)) {
    return weight.role == WeightRole::kHead || spec.tied_head ? CodeType::kInt6 : CodeType::kTable4;
  }
  // Values are sensitive, and so are keys if several heads share them.
  if (weight.role == WeightRole::kQkv) {
    const AttentionSpec& attention = spec.layers[weight.layer].mixer;
    // A rank with one KV head may share it with other ranks, which must all decide alike.
    const bool shares_keys = attention.num_kv_heads < std::max(attention.num_heads, 2);
    const int first_wide_row = attention.query_size() + (shares_keys ? 0 : attention.kv_size());
    return part.first_row >= first_wide_row ? CodeType::kInt6 : CodeType::kTable4;
  }
  if (weight.role == WeightRole::kAttentionOut) return CodeType::kTable4;
  if (IsInLastLayers(spec, weight)) return CodeType::kInt6;
  // `down` meets the largest inputs, and in which layers varies from model to model.
  return weight.role == WeightRole::kDown ? CodeType::kInt5 : CodeType::kTable4;
}

}  // namespace

bool IsWorthQuantizing(const Weight& weight) {
  return weight.kind == WeightKind::kMatrix && weight.role != WeightRole::kPositions;
}

std::optional<QuantFormat> QuantFormatFor(const ModelSpec& spec, const Weight& weight,
                                          const WeightPart& part, Quantization quantization) {
  if (!IsWorthQuantizing(weight) || weight.cols % kQuantRun != 0) return std::nullopt;
  switch (quantization) {
    case Quantization::kNone:
      return std::nullopt;
    case Quantization::kInt8:
      // A plain matrix also spares its inputs the rounding to 8 bits, which costs more here.
      if (weight.role == WeightRole::kGateUp && IsInLastLayers(spec, weight)) return std::nullopt;
      return WithSteps(CodeType::kInt8);
    case Quantization::kInt4:
      return WithSteps(Int4CodeFor(spec, weight, part));
    case Quantization::kFp8:
      // Logits need more than E4M3's four significant bits.
      if (IsOverVocabulary(weight)) return WithSteps(CodeType::kInt8);
      return QuantFormat{.code = CodeType::kFp8, .span = weight.cols, .scale_type = DType::kF32};
  }
  std::abort();
}

const char* NameOf(Quantization quantization) {
  switch (quantization) {
    case Quantization::kNone:
      return "none";
    case Quantization::kInt8:
      return "int8";
    case Quantization::kInt4:
      return "int4";
    case Quantization::kFp8:
      return "fp8";
  }
  std::abort();
}

}  // namespace cistern

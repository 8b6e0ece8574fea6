#include "common/model/quantized/quant_policy.h"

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

CodeType Int4CodeFor(const ModelSpec& spec, const Weight& weight, const WeightPart& part) {
  if (IsOverVocabulary(weight)) return CodeType::kInt6;
  const AttentionSpec& attention = spec.layers[weight.layer].mixer;
  if (weight.role == WeightRole::kQkv && part.first_row >= attention.query_size()) {
    return CodeType::kInt5;
  }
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

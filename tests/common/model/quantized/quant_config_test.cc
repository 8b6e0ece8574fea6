#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "common/model/checkpoint.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"

namespace cistern {
namespace {

using Refusals = std::vector<std::pair<std::string, std::string>>;

absl::StatusOr<ModelLayout> InspectQuantized(const std::string& settings, int hidden_size = 64) {
  static const TestCheckpoint kPlain = MakeCheckpoint({.vocab_size = 32,
                                                       .hidden_size = 64,
                                                       .intermediate_size = 64,
                                                       .num_layers = 1,
                                                       .head_size = 16});
  TestCheckpoint checkpoint = {.config = kPlain.config};
  checkpoint.PatchConfig(fmt::format(R"({{"hidden_size": {}, "quantization_config": {{{}}}}})",
                                     hidden_size, settings));
  const TempDir dir;
  WriteFile(dir.path() / "config.json", checkpoint.config);
  return InspectModelConfig(dir.path());
}

void ExpectRefused(const std::string& common, const Refusals& refusals) {
  for (const auto& [settings, words] : refusals) {
    EXPECT_THAT(InspectQuantized(common + settings),
                ::testing::AllOf(FailsWith("config.json: "), FailsWith(words)))
        << settings;
  }
}

TEST(QuantConfigTest, OtherMethodsAreRefusedByName) {
  ExpectRefused("", {{R"("quant_method": "bitsandbytes", "load_in_4bit": true)",
                      R"(quantization_config.quant_method: "bitsandbytes" is not supported )"
                      "(supported: awq, gptq, fp8, fbgemm_fp8, compressed-tensors)"},
                     {R"("load_in_8bit": true)", "load_in_8bit: bitsandbytes is not supported"},
                     {R"("quant_method": "modelopt")", R"("modelopt" is not supported)"},
                     {R"("quant_method": "mxfp4")", R"("mxfp4" is not supported)"},
                     {R"("quant_method": 4)", "quant_method: expected a string"},
                     {R"("bits": 4, "group_size": 64)", "quant_method: is missing, as in MLX's"}});
}

TEST(QuantConfigTest, OtherLayoutsOfAwqAreRefused) {
  ExpectRefused(R"("quant_method": "awq", )",
                {{R"("version": "GEMV")", R"(version: "GEMV" is not supported (supported: gemm))"},
                 {R"("version": "marlin")", R"("marlin" is not supported)"},
                 {R"("format": "gemv_fast")", R"(format: "gemv_fast" is not supported)"},
                 {R"("backend": "llm-awq")", "llm-awq's layout is not supported"},
                 {R"("bits": 8)", "bits: 8-bit weights are not supported here (supported: 4)"},
                 {R"("modules_to_not_convert": "q_proj")", "expected a list of strings"}});
}

TEST(QuantConfigTest, OtherKindsOfGptqAreRefused) {
  ExpectRefused(R"("quant_method": "gptq", )",
                {{R"("bits": 2)", "bits: 2-bit weights are not supported here (supported: 4, 8)"},
                 {R"("bits": 3)", "3-bit weights"},
                 {R"("sym": true)", "bits: expected an integer"}});
  ExpectRefused(
      R"("quant_method": "gptq", "bits": 4, )",
      {{R"("group_size": 16)", "group_size: groups of 16 columns are not supported"},
       {R"("group_size": 0)", "groups of 0 columns"},
       {R"("group_size": -32)", "groups of -32 columns"},
       {R"("checkpoint_format": "marlin")",
        R"("marlin" is not supported (supported: gptq, gptq_v2))"},
       {R"("format": "bitblas")", R"(format: "bitblas" is not supported)"},
       {R"("is_marlin_format": true)", "Marlin's layout is not supported"},
       {R"("pack_dtype": "int16")", R"(pack_dtype: "int16" is not supported)"},
       {R"("rotation": "hadamard")", "rotated weights are not supported"},
       {R"("adapter": {"name": "lora"})", "adapters are not supported"},
       {R"("dynamic": {"+:a\n": {"bits": 3}})", R"(dynamic.+:a\n.bits: 3-bit weights)"},
       {R"("dynamic": {"-:(": {}})", R"(dynamic: "(" is not a regular expression)"},
       {R"("modules_in_block_to_quantize": ["a"])", "expected a list of lists of strings"}});
}

TEST(QuantConfigTest, OtherKindsOfFp8AreRefused) {
  ExpectRefused(R"("quant_method": "fp8", )",
                {{R"("fmt": "e5m2")", R"(fmt: "e5m2" is not supported)"},
                 {R"("weight_block_size": [128])", "expected a list of 2 integers"},
                 {R"("weight_block_size": [0, 128])", "expected a list of 2 integers"},
                 {R"("weight_block_size": [16, 16])", "groups of 16 columns"}});
}

TEST(QuantConfigTest, OtherKindsOfCompressedTensorsAreRefused) {
  const auto with = [](std::string_view format, std::string_view weights,
                       std::string_view rest = "") {
    return fmt::format(R"("format": "{}", "config_groups": {{"g": {{"targets": ["Linear"], )"
                       R"("weights": {{{}}}{}}}}})",
                       format, weights, rest);
  };
  ExpectRefused(
      R"("quant_method": "compressed-tensors", )",
      {{with("nvfp4-pack-quantized", R"("num_bits": 4)"),
        R"("nvfp4-pack-quantized" is not supported)"},
       {with("marlin-24", R"("num_bits": 4)"), R"("marlin-24" is not supported)"},
       {with("dense", R"("num_bits": 8)"), R"(format: "dense" is not supported)"},
       {with("mixed-precision", R"("num_bits": 4)", R"(, "format": "mxfp4-pack-quantized")"),
        R"(config_groups.g.format: "mxfp4-pack-quantized" is not supported)"},
       {with("pack-quantized", R"("num_bits": 3)"), "weights.num_bits: 3-bit weights"},
       {with("int-quantized", R"("num_bits": 4)"), "4-bit weights are not supported here"},
       {with("pack-quantized", R"("type": "float")"), R"(type: "float" is not supported)"},
       {with("pack-quantized", R"("strategy": "tensor_group")"),
        R"("tensor_group" is not supported)"},
       {with("float-quantized", R"("type": "float", "symmetric": false)"), "symmetric: only true"},
       {with("pack-quantized", R"("num_bits": 4)", R"(, "input_activations": {"num_bits": 4})"),
        "activations of fewer than 8 bits"},
       {R"("sparsity_config": {"format": "sparse-24-bitmask"})",
        R"(sparsity_config.format: "sparse-24-bitmask" is not supported)"},
       {R"("transform_config": {"config_groups": {"u": {"type": "hadamard"}}})",
        "transforms are not supported"}});
}

TEST(QuantConfigTest, PatternsHaveLimits) {
  ExpectRefused(R"("quant_method": "compressed-tensors", "ignore": )",
                {{R"re(["re:(.*)*(.*)*\\d{9}"])re", "takes too long to match"},
                 {fmt::format(R"(["re:{}"])", std::string(20'000, 'a')), "more than 16384 bytes"},
                 {fmt::format("[{}]", fmt::join(std::vector<std::string>(4097, R"("a")"), ",")),
                  "more than 4096 modules"}});
}

TEST(QuantConfigTest, RowsMustBeWholeRuns) {
  EXPECT_THAT(InspectQuantized(R"("quant_method": "fp8")", 48),
              FailsWith("q_proj is quantised, which is not supported for 48 columns"));
}

TEST(QuantConfigTest, SettingsForTheKvCacheAloneLeaveTheWeightsPlain) {
  const absl::StatusOr<ModelLayout> model = InspectQuantized(
      R"("quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8})");
  ASSERT_THAT(model, IsOk());
  EXPECT_FALSE(HasQuantizedMatrix(*model));
}

}  // namespace
}  // namespace cistern

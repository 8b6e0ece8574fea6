#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "common/model/checkpoint.h"
#include "common/model/memory/cuda_needs.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"

namespace cistern {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Pointwise;

absl::StatusOr<ModelLayout> InspectPatched(std::string_view patch, const TinyModel& model = {}) {
  TestCheckpoint checkpoint = MakeCheckpoint(model);
  checkpoint.PatchConfig(patch);
  const TempDir dir;
  WriteFile(dir.path() / "config.json", checkpoint.config);
  return InspectModelConfig(dir.path());
}

ModelSpec SpecOf(std::string_view patch, const TinyModel& model = {}) {
  return InspectPatched(patch, model).value().spec;
}

std::vector<float> FrequenciesOf(std::string_view patch) {
  return RopeFrequencies(SpecOf(patch, {.head_size = 20}).ropes.at(0), /*max_model_len=*/1);
}

// The spec of the tiny Llama's config.json, under another family's name and with more fields.
absl::StatusOr<ModelLayout> InspectAs(std::string_view family, std::string_view fields) {
  return InspectPatched(
      fmt::format(R"({{"model_type": "{}", "architectures": null, {}}})", family, fields));
}

ModelSpec SpecAs(std::string_view family, std::string_view fields) {
  return InspectAs(family, fields).value().spec;
}

std::vector<int> WindowsOf(const ModelSpec& spec) {
  std::vector<int> windows(spec.layers.size());
  std::ranges::transform(spec.layers, windows.begin(),
                         [](const LayerSpec& layer) { return layer.mixer.window; });
  return windows;
}

TEST(ConfigTest, AbsentFieldsTakeTheFamilysDefaults) {
  constexpr std::string_view kBare = R"({"num_key_value_heads": null, "head_dim": null,
      "max_position_embeddings": null, "tie_word_embeddings": null, "architectures": null,
      "attention_bias": null, "mlp_bias": null, "num_attention_heads": 6})";
  const LayerSpec usual{.mixer = {.num_heads = 6,
                                  .num_kv_heads = 6,
                                  .head_size = 8,
                                  .rope = 0,
                                  .scale = 1 / std::sqrt(8)},
                        .feed_forward = {.intermediate_size = 72}};
  ModelSpec expected{.family = "llama",
                     .vocab_size = 300,
                     .hidden_size = 48,
                     .max_position_embeddings = 2048,
                     .default_context = 2048,
                     .layers = {usual, usual},
                     .ropes = {{.size = 8, .theta = 10000}},
                     .norm_epsilon = 1e-6F};
  EXPECT_EQ(SpecOf(kBare), expected);

  expected.family = "qwen2";
  expected.max_position_embeddings = expected.default_context = 32768;
  for (LayerSpec& layer : expected.layers) layer.mixer.qkv_bias = true;
  EXPECT_EQ(SpecOf(kBare, {.family = "qwen2"}), expected);
}

TEST(ConfigTest, EverySpellingOfRopeMeansTheSame) {
  const RopeSpec expected{.size = 12, .theta = 500, .scaling = RopeScaling::kLinear, .factor = 4};
  for (const std::string_view patch : {
           R"({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}})",
           R"({"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}})",
           R"({"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 500}})",
           R"({"rope_theta": 7, "rope_scaling": {},
               "rope_parameters": {"type": "linear", "factor": 4, "rope_theta": 500}})",
       }) {
    EXPECT_EQ(SpecOf(patch).ropes.at(0), expected) << patch;
  }
}

// The expected values are transformers' `inv_freq` for a head of 20.
TEST(ConfigTest, RopeFrequenciesAreThoseOfTransformers) {
  EXPECT_THAT(FrequenciesOf(R"({"rope_theta": 100000})"),
              Pointwise(::testing::FloatEq(),
                        {0x1.000000p+0F, 0x1.43d136p-2F, 0x1.99999ap-4F, 0x1.030dc2p-5F,
                         0x1.47ae12p-7F, 0x1.9e7c70p-9F, 0x1.0624d8p-10F, 0x1.4b96c2p-12F,
                         0x1.a36e2cp-14F, 0x1.09456ap-15F}));
  EXPECT_THAT(FrequenciesOf(R"({"rope_scaling": {"type": "linear", "factor": 3}})"),
              Pointwise(::testing::FloatEq(),
                        {0x1.555556p-2F, 0x1.0fc646p-3F, 0x1.b0c810p-5F, 0x1.589638p-6F,
                         0x1.125d6ep-7F, 0x1.b4e81ap-9F, 0x1.5bdf0ap-10F, 0x1.14faeep-11F,
                         0x1.b91236p-13F, 0x1.5f2ff0p-14F}));
  EXPECT_THAT(FrequenciesOf(R"({"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3",
                  "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                  "original_max_position_embeddings": 8192}})"),
              Pointwise(::testing::FloatEq(),
                        {0x1.000000p+0F, 0x1.13adb4p-2F, 0x1.28dea6p-4F, 0x1.3fb09cp-6F,
                         0x1.5843a6p-8F, 0x1.132ba4p-11F, 0x1.8f399cp-15F, 0x1.ade9d4p-17F,
                         0x1.cef5dcp-19F, 0x1.f28c4cp-21F}));
}

TEST(ConfigTest, WhatIsWrongOrUnsupportedIsRefusedByName) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases = {
      {R"({"model_type": "mamba"})",
       R"("mamba" is not supported (supported: baichuan, gemma3, gemma3_text, gpt2, internlm2, )"
       "llama, mistral, phi3, qwen2, qwen3)"},
      {R"({"model_type": null})", "model_type: is missing"},
      {R"({"architectures": ["LlamaForSequenceClassification"]})", "supported: LlamaForCausalLM"},
      {R"({"architectures": "LlamaForCausalLM"})", "architectures: expected a list"},
      {R"({"hidden_act": "relu"})", R"(hidden_act: "relu" is not supported)"},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "quantization_config"},
      {R"({"torch_dtype": "int8"})", R"(torch_dtype: "int8" is not supported)"},
      {R"({"rope_scaling": {"type": "mrope"}})",
       R"(rope_scaling.type: "mrope" is not supported (supported: default, linear, dynamic, )"
       "llama3, yarn, longrope, su)"},
      {R"({"rope_parameters": {"rope_type": "proportional"}})", "rope_parameters.rope_type"},
      {R"({"rope_scaling": {"type": "yarn", "beta_fast": 1, "beta_slow": 2}})", "beta_fast"},
      {R"({"rope_scaling": {"type": "longrope", "short_factor": [1, 2]}})",
       "rope_scaling.short_factor: expected a list of 6 positive numbers, found [1,2]"},
      {R"({"is_causal": false})", "is_causal: only true is supported"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "full_attention"},
      {R"({"rope_scaling": {"type": "linear"}})", "rope_scaling.factor: expected a positive"},
      {R"({"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 2,
                            "high_freq_factor": 2}})",
       "high_freq_factor: must be greater"},
      {R"({"rope_scaling": 2})", "rope_scaling: expected an object, found 2"},
      {R"({"rope_theta": 1e300})", "rope_theta"},
      {R"({"rope_interleaved": true})", "rope_interleaved"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"vocab_size": null})", "vocab_size: expected an integer from 1 to"},
      {R"({"vocab_size": "300\n"})", R"(found "300\n")"},
      {R"({"hidden_size": 48.5})", "hidden_size"},
      {R"({"num_hidden_layers": 18446744073709551615})", "num_hidden_layers"},
      {R"({"num_attention_heads": 0, "head_dim": null})", "num_attention_heads"},
      {R"({"num_key_value_heads": 3})", "3 does not divide num_attention_heads, 4"},
      {R"({"head_dim": 7})", "head_dim"},
      {R"({"head_dim": null, "hidden_size": 4096})", "heads of 1024"},
      {R"({"rms_norm_eps": -1})", "rms_norm_eps"},
      {R"({"tie_word_embeddings": 1})", "tie_word_embeddings: expected true or false"},
  };
  for (const auto& [patch, message] : cases) {
    EXPECT_THAT(InspectPatched(patch), AllOf(FailsWith("config.json: "), FailsWith(message)));
  }
}

TEST(ConfigTest, EachFamilyRefusesWhatItDoesNotImplement) {
  const std::vector<std::tuple<std::string_view, std::string_view, std::string_view>> cases = {
      {"gemma3_text", R"("final_logit_softcapping": 30.0)", "final_logit_softcapping: only null"},
      {"gemma3_text", R"("attn_logit_softcapping": 50.0)", "attn_logit_softcapping: only null"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters": {"rope_type": "linear"})", "rope_parameters: must"},
      {"gemma3_text", R"("layer_types": ["full_attention"])", "has 1 entries for 2 layers"},
      {"gemma3", R"("text_config": {"hidden_size": 0})", "text_config.hidden_size: expected"},
      {"qwen3", R"("layer_types": ["full_attention", "linear_attention"])",
       R"("linear_attention" is not supported (supported: full_attention, sliding_attention))"},
      {"qwen2", R"("layer_types": ["full_attention", "sliding_attention"])", "no sliding_window"},
      {"mistral", R"("sliding_window": 0)", "sliding_window: expected an integer from 1"},
      {"phi3", R"("partial_rotary_factor": 0.25)", "must leave an even number of a head's 12"},
      {"phi3", R"("partial_rotary_factor": 2)", "partial_rotary_factor"},
      {"baichuan", R"("tie_word_embeddings": true)", "tie_word_embeddings: only false"},
      {"gpt2", R"("n_embd": 48, "n_layer": 1, "n_head": 5, "num_attention_heads": null)",
       "5 does not divide n_embd, 48"},
      {"gpt2", R"("n_embd": 48, "n_layer": 1, "n_head": 4, "add_cross_attention": true)",
       "add_cross_attention"},
  };
  for (const auto& [family, fields, message] : cases) {
    EXPECT_THAT(InspectAs(family, fields), FailsWith(message)) << family << ": " << fields;
  }
}

TEST(ConfigTest, WindowsGoOnlyToTheLayersThatUseThem) {
  constexpr int kAll = kWholeContext;
  EXPECT_THAT(WindowsOf(SpecAs("qwen2", R"("sliding_window": 8, "max_window_layers": 0)")),
              ElementsAre(kAll, kAll));
  EXPECT_THAT(WindowsOf(SpecAs("qwen2", R"("use_sliding_window": true, "max_window_layers": 2)")),
              ElementsAre(kAll, kAll));
  EXPECT_THAT(WindowsOf(SpecAs("qwen2", R"("use_sliding_window": true, "max_window_layers": 1)")),
              ElementsAre(kAll, 4096));
  EXPECT_THAT(WindowsOf(SpecAs("gemma3_text", R"("num_hidden_layers": 7, "sliding_window": 9)")),
              ElementsAre(9, 9, 9, 9, 9, kAll, 9));
  EXPECT_THAT(
      WindowsOf(SpecAs("mistral", R"("layer_types": ["sliding_attention", "full_attention"])")),
      ElementsAre(4096, kAll));
}

TEST(ConfigTest, MistralHasAWindowUnlessThatIsNull) {
  const TempDir dir;
  const auto windows_with = [&](std::string_view fields) {
    WriteFile(dir.path() / "config.json",
              fmt::format(R"({{"model_type": "mistral", "vocab_size": 9, "hidden_size": 8, {}
                  "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}})",
                          fields));
    return WindowsOf(InspectModelConfig(dir.path()).value().spec);
  };
  EXPECT_THAT(windows_with(""), ElementsAre(4096));
  EXPECT_THAT(windows_with(R"("sliding_window": null,)"), ElementsAre(kWholeContext));
}

TEST(ConfigTest, ScalingSetsTheDefaultContextAndTheLongest) {
  const auto contexts = [](std::string_view scaling) {
    const ModelSpec spec = SpecOf(fmt::format(R"({{"rope_scaling": {{{}}}}})", scaling),
                                  {.head_size = 2, .max_position_embeddings = 1000});
    return std::pair(spec.default_context, spec.max_position_embeddings);
  };
  EXPECT_EQ(contexts(R"("type": "dynamic", "factor": 2)"), std::pair(1000, 1000));
  EXPECT_EQ(contexts(R"("type": "linear", "factor": 2)"), std::pair(1000, 2000));
  EXPECT_EQ(contexts(R"("type": "yarn", "factor": 4)"), std::pair(4000, 4000));
  EXPECT_EQ(contexts(R"("type": "yarn", "factor": 4, "original_max_position_embeddings": 250)"),
            std::pair(1000, 1000));
  for (const char* type : {"longrope", "su", "yarn"}) {
    EXPECT_EQ(contexts(fmt::format(R"("type": "{}", "original_max_position_embeddings": 250,
                                      "short_factor": [1], "long_factor": [2])",
                                   type)),
              std::pair(250, 1000));
  }
}

TEST(ConfigTest, LongFactorsAreForAnyContextPastTheOriginal) {
  const RopeSpec rope = SpecOf(R"({"original_max_position_embeddings": 100, "rope_scaling":
      {"type": "longrope", "short_factor": [2], "long_factor": [8]}})",
                               {.head_size = 2})
                            .ropes[0];
  EXPECT_THAT(RopeFrequencies(rope, 100), ElementsAre(0.5F));
  EXPECT_THAT(RopeFrequencies(rope, 101), ElementsAre(0.125F));
}

TEST(ConfigTest, BaichuansVariantsAreToldApartByTheirSizes) {
  const ModelSpec small = SpecAs("baichuan", R"("hidden_size": 4096, "vocab_size": 125696,
      "max_position_embeddings": null)");
  EXPECT_EQ(std::tuple(small.ropes.size(), small.alibi_slopes.size(), small.normalised_head),
            std::tuple(1U, 0U, true));
  const ModelSpec first = SpecAs("baichuan", R"("hidden_size": 5120, "vocab_size": 64000)");
  EXPECT_EQ(std::tuple(first.ropes.size(), first.alibi_slopes.size(), first.normalised_head),
            std::tuple(0U, 4U, false));
}

TEST(ConfigTest, TheFirstBaichuanSpellsItsArchitectureOtherwise) {
  EXPECT_FALSE(SpecAs("baichuan", R"("architectures": ["BaiChuanForCausalLM"],
      "vocab_size": 64000)")
                   .normalised_head);
}

TEST(ConfigTest, GemmaIsNeverRunInHalfPrecisionOnAGpu) {
  EXPECT_EQ(CudaDType(InspectAs("llama", R"("torch_dtype": "float16")").value()), DType::kF16);
  EXPECT_EQ(CudaDType(InspectAs("gemma3_text", R"("torch_dtype": "float16")").value()),
            DType::kBf16);
}

TEST(ConfigTest, QuantisedModelRunsOnAGpuInTheTypeOfItsPlainMatrices) {
  const auto dtype_of = [](const char* field, bool has_plain_embedding) {
    ModelLayout model = InspectAs("llama", field).value();
    for (Weight& weight : model.weights) {
      if (weight.kind != WeightKind::kMatrix) continue;
      if (has_plain_embedding && weight.role == WeightRole::kEmbedding) continue;
      weight.format = StorageFormat::kQuantized;
      for (WeightPart& part : weight.parts) part.format = StorageFormat::kQuantized;
    }
    return CudaDType(model);
  };
  EXPECT_EQ(dtype_of(R"("torch_dtype": "float16")", true), DType::kF16);
  EXPECT_EQ(dtype_of(R"("torch_dtype": "bfloat16")", true), DType::kBf16);
  EXPECT_EQ(dtype_of(R"("torch_dtype": "float16")", false), DType::kBf16);
}

TEST(ConfigTest, GpuRunsOnlyOne16BitTypeThatTheActivationsFit) {
  const auto runs = [](std::string_view family, DType activation_dtype, KvFormat kv_format) {
    return CudaNeeds().RunsTypes(SpecAs(family, R"("torch_dtype": "float16")"),
                                 {.activation_dtype = activation_dtype, .kv_format = kv_format});
  };
  EXPECT_TRUE(runs("llama", DType::kF16, KvFormat::kF16));
  EXPECT_FALSE(runs("llama", DType::kF16, KvFormat::kBf16));
  EXPECT_FALSE(runs("llama", DType::kBf16, KvFormat::kF32));
  EXPECT_FALSE(runs("llama", DType::kF32, KvFormat::kF32));
  EXPECT_TRUE(runs("llama", DType::kBf16, KvFormat::kInt8));
  EXPECT_FALSE(runs("llama", DType::kF32, KvFormat::kFp8));
  EXPECT_TRUE(runs("gemma3_text", DType::kBf16, KvFormat::kBf16));
  EXPECT_FALSE(runs("gemma3_text", DType::kF16, KvFormat::kF16));
}

TEST(ConfigTest, GpuRefusesAPartOfAHeadThatItCannotTurn) {
  EXPECT_THAT(
      CudaNeeds().CheckRuns(SpecAs("phi3", R"("head_dim": 128, "partial_rotary_factor": 0.75)")),
      IsOk());
  EXPECT_THAT(
      CudaNeeds().CheckRuns(SpecAs("phi3", R"("head_dim": 96, "partial_rotary_factor": 0.75)")),
      FailsWith("partial_rotary_factor leaves 72"));
}

TEST(ConfigTest, GpuRefusesLayersWithDifferentHeads) {
  ModelSpec spec = SpecOf("{}", {.head_size = 64});
  spec.layers[1].feed_forward.intermediate_size = 16;
  EXPECT_THAT(CudaNeeds().CheckRuns(spec), IsOk());
  spec.layers[1].mixer.num_kv_heads = 1;
  EXPECT_THAT(CudaNeeds().CheckRuns(spec), FailsWith("every layer to have the same heads"));
}

}  // namespace
}  // namespace cistern

#include "common/rpc/worker_codec.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

namespace cistern {
namespace {

namespace pb = worker::v1;

pb::DType Encode(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return pb::D_TYPE_BF16;
    case DType::kF16:
      return pb::D_TYPE_F16;
    case DType::kF32:
      return pb::D_TYPE_F32;
  }
  std::abort();
}

absl::StatusOr<DType> Decode(pb::DType encoded) {
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (Encode(dtype) == encoded) return dtype;
  }
  return Invalid("unknown activation_dtype {}", static_cast<int>(encoded));
}

pb::KvFormat Encode(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return pb::KV_FORMAT_BF16;
    case KvFormat::kF16:
      return pb::KV_FORMAT_F16;
    case KvFormat::kF32:
      return pb::KV_FORMAT_F32;
    case KvFormat::kInt8:
      return pb::KV_FORMAT_INT8;
    case KvFormat::kFp8:
      return pb::KV_FORMAT_FP8;
  }
  std::abort();
}

absl::StatusOr<KvFormat> Decode(pb::KvFormat encoded) {
  for (const KvFormat format :
       {KvFormat::kBf16, KvFormat::kF16, KvFormat::kF32, KvFormat::kInt8, KvFormat::kFp8}) {
    if (Encode(format) == encoded) return format;
  }
  return Invalid("unknown kv_format {}", static_cast<int>(encoded));
}

pb::CpuArithmetic Encode(CpuArithmetic arithmetic) {
  switch (arithmetic) {
    case CpuArithmetic::kF32:
      return pb::CPU_ARITHMETIC_F32;
    case CpuArithmetic::kBf16:
      return pb::CPU_ARITHMETIC_BF16;
    case CpuArithmetic::kBf16IfFaster:
      return pb::CPU_ARITHMETIC_BF16_IF_FASTER;
    case CpuArithmetic::kInt8:
      return pb::CPU_ARITHMETIC_INT8;
  }
  std::abort();
}

absl::StatusOr<CpuArithmetic> Decode(pb::CpuArithmetic encoded) {
  for (const CpuArithmetic arithmetic : {CpuArithmetic::kF32, CpuArithmetic::kBf16,
                                         CpuArithmetic::kBf16IfFaster, CpuArithmetic::kInt8}) {
    if (Encode(arithmetic) == encoded) return arithmetic;
  }
  return Invalid("unknown cpu_arithmetic {}", static_cast<int>(encoded));
}

pb::Quantization Encode(Quantization quantization) {
  switch (quantization) {
    case Quantization::kNone:
      return pb::QUANTIZATION_NONE;
    case Quantization::kInt8:
      return pb::QUANTIZATION_INT8;
    case Quantization::kInt4:
      return pb::QUANTIZATION_INT4;
    case Quantization::kFp8:
      return pb::QUANTIZATION_FP8;
  }
  std::abort();
}

absl::StatusOr<Quantization> Decode(pb::Quantization encoded) {
  for (const Quantization quantization :
       {Quantization::kNone, Quantization::kInt8, Quantization::kInt4, Quantization::kFp8}) {
    if (Encode(quantization) == encoded) return quantization;
  }
  return Invalid("unknown quantization {}", static_cast<int>(encoded));
}

void ToProto(const SamplingParams& sampling, pb::Sampling& message) {
  const SamplingRules& rules = sampling.rules;
  message.set_repetition_penalty(rules.repetition_penalty);
  message.set_frequency_penalty(rules.frequency_penalty);
  message.set_presence_penalty(rules.presence_penalty);
  message.set_temperature(rules.temperature);
  message.set_min_p(rules.min_p);
  message.set_top_k(rules.top_k);
  message.set_top_p(rules.top_p);
  message.set_seed(rules.seed);
  for (const LogitBias& bias : sampling.logit_bias) {
    message.add_bias_tokens(bias.token);
    message.add_bias_values(bias.bias);
  }
  message.mutable_stop_tokens()->Add(sampling.stop_tokens.begin(), sampling.stop_tokens.end());
  message.set_min_tokens(sampling.min_tokens);
  message.set_num_top_logprobs(sampling.num_top_logprobs);
}

absl::StatusOr<SamplingParams> Decode(const pb::Sampling& message) {
  if (message.bias_tokens_size() != message.bias_values_size()) {
    return Invalid("bias_tokens and bias_values differ in length");
  }
  SamplingParams sampling{
      .rules = {.repetition_penalty = message.repetition_penalty(),
                .frequency_penalty = message.frequency_penalty(),
                .presence_penalty = message.presence_penalty(),
                .temperature = message.temperature(),
                .min_p = message.min_p(),
                .top_k = message.top_k(),
                .top_p = message.top_p(),
                .seed = message.seed()},
      .stop_tokens = {message.stop_tokens().begin(), message.stop_tokens().end()},
      .min_tokens = message.min_tokens(),
      .num_top_logprobs = message.num_top_logprobs()};
  for (int i = 0; i < message.bias_tokens_size(); ++i) {
    sampling.logit_bias.push_back({message.bias_tokens(i), message.bias_values(i)});
  }
  return sampling;
}

void ToProto(const SequenceStart& start, pb::SequenceStart& message) {
  message.mutable_tokens()->Add(start.tokens.begin(), start.tokens.end());
  message.set_num_prompt_tokens(start.num_prompt_tokens);
  message.set_choice(start.choice);
  ToProto(start.sampling, *message.mutable_sampling());
  message.set_num_top_prompt_logprobs(start.num_top_prompt_logprobs);
}

absl::StatusOr<SequenceStart> Decode(const pb::SequenceStart& message) {
  ASSIGN_OR_RETURN(SamplingParams sampling, Decode(message.sampling()));
  return SequenceStart{.tokens = {message.tokens().begin(), message.tokens().end()},
                       .num_prompt_tokens = message.num_prompt_tokens(),
                       .choice = message.choice(),
                       .sampling = std::move(sampling),
                       .num_top_prompt_logprobs = message.num_top_prompt_logprobs()};
}

void ToProto(const Chunk& chunk, pb::Chunk& message) {
  message.set_sequence(chunk.sequence.value());
  if (chunk.start) ToProto(*chunk.start, *message.mutable_start());
  for (const BlockId block : chunk.new_blocks) message.add_new_blocks(block.value());
  message.set_position(chunk.position);
  message.set_num_tokens(chunk.num_tokens);
  message.set_score_position(chunk.score_position);
  message.set_num_scored(chunk.num_scored);
  message.set_sample(chunk.sample);
  message.set_masked(chunk.masked);
}

absl::StatusOr<Chunk> Decode(const pb::Chunk& message) {
  Chunk chunk{.sequence = SequenceId(message.sequence()),
              .position = message.position(),
              .num_tokens = message.num_tokens(),
              .score_position = message.score_position(),
              .num_scored = message.num_scored(),
              .sample = message.sample(),
              .masked = message.masked()};
  if (message.has_start()) {
    ASSIGN_OR_RETURN(chunk.start, Decode(message.start()));
  }
  chunk.new_blocks.reserve(message.new_blocks_size());
  for (const int32_t block : message.new_blocks()) chunk.new_blocks.emplace_back(block);
  return chunk;
}

}  // namespace

void ToProto(const Capacity& capacity, pb::Capacity& message) {
  message.Clear();
  message.set_num_blocks(capacity.num_blocks);
  message.set_max_model_len(capacity.max_model_len);
  message.set_max_num_seqs(capacity.max_num_seqs);
  message.set_max_num_batched_tokens(capacity.max_num_batched_tokens);
  message.set_num_threads(capacity.num_threads);
  message.set_num_ranks(capacity.num_ranks);
  message.set_activation_dtype(Encode(capacity.activation_dtype));
  message.set_kv_format(Encode(capacity.kv_format));
  message.set_cpu_arithmetic(Encode(capacity.cpu_arithmetic));
  message.set_takes_masks(capacity.takes_masks);
  message.set_quantization(Encode(capacity.quantization));
  if (capacity.device == DeviceKind::kCuda) {
    pb::CudaOptions& cuda = *message.mutable_cuda();
    cuda.set_use_graphs(capacity.cuda.use_graphs);
    cuda.set_batch_invariant(capacity.cuda.batch_invariant);
    cuda.set_library_bytes(capacity.cuda.library_bytes);
    cuda.set_host_is_bounded(capacity.cuda.host_is_bounded);
    cuda.set_host_library_bytes(capacity.cuda.host_library_bytes);
  }
}

absl::Status FromProto(const pb::Capacity& message, Capacity& capacity) {
  ASSIGN_OR_RETURN(const DType activation_dtype, Decode(message.activation_dtype()));
  ASSIGN_OR_RETURN(const KvFormat kv_format, Decode(message.kv_format()));
  ASSIGN_OR_RETURN(const CpuArithmetic cpu_arithmetic, Decode(message.cpu_arithmetic()));
  ASSIGN_OR_RETURN(const Quantization quantization, Decode(message.quantization()));
  capacity = {.num_blocks = message.num_blocks(),
              .max_model_len = message.max_model_len(),
              .max_num_seqs = message.max_num_seqs(),
              .max_num_batched_tokens = message.max_num_batched_tokens(),
              .num_threads = message.num_threads(),
              .activation_dtype = activation_dtype,
              .kv_format = kv_format,
              .num_ranks = message.num_ranks(),
              .cpu_arithmetic = cpu_arithmetic,
              .takes_masks = message.takes_masks(),
              .quantization = quantization};
  if (message.has_cuda()) {
    capacity.device = DeviceKind::kCuda;
    capacity.cuda = {.use_graphs = message.cuda().use_graphs(),
                     .batch_invariant = message.cuda().batch_invariant(),
                     .library_bytes = message.cuda().library_bytes(),
                     .host_library_bytes = message.cuda().host_library_bytes(),
                     .host_is_bounded = message.cuda().host_is_bounded()};
  }
  return absl::OkStatus();
}

void ToProto(const StepPlan& plan, pb::StepRequest& message) {
  message.Clear();
  message.set_epoch(plan.epoch.value());
  message.set_step(plan.step.value());
  for (const Chunk& chunk : plan.chunks) ToProto(chunk, *message.add_chunks());
}

absl::Status FromProto(const pb::StepRequest& message, StepPlan& plan) {
  plan.epoch = Epoch(message.epoch());
  plan.step = StepId(message.step());
  plan.chunks.clear();
  for (const pb::Chunk& encoded : message.chunks()) {
    ASSIGN_OR_RETURN(Chunk chunk, Decode(encoded));
    plan.chunks.push_back(std::move(chunk));
  }
  return absl::OkStatus();
}

void ToProto(const StepMasks& masks, pb::StepMasks& message) {
  message.Clear();
  message.set_epoch(masks.epoch.value());
  message.set_step(masks.step.value());
  std::map<TokenMask, uint32_t> numbers = {{nullptr, 0}};
  for (const TokenMask& mask : masks.masks) {
    const auto [entry, is_new] = numbers.try_emplace(mask, message.masks_size() + 1);
    if (is_new) message.add_masks()->mutable_words()->Add(mask->begin(), mask->end());
    message.add_mask_numbers(entry->second);
  }
}

absl::Status FromProto(const pb::StepMasks& message, StepMasks& masks) {
  std::vector<TokenMask> by_number = {nullptr};
  for (const pb::TokenMask& mask : message.masks()) {
    const uint32_t* words = mask.words().data();
    by_number.push_back(std::make_shared<std::vector<uint32_t>>(words, words + mask.words_size()));
  }
  masks = {.epoch = Epoch(message.epoch()), .step = StepId(message.step())};
  for (const uint32_t number : message.mask_numbers()) {
    if (number >= by_number.size()) {
      return Invalid("there is no mask {} of {}", number, message.masks_size());
    }
    masks.masks.push_back(by_number[number]);
  }
  return absl::OkStatus();
}

void ToProto(const StepResult& result, pb::StepResponse& message) {
  message.Clear();
  message.set_step(result.step.value());
  for (const ChunkResult& chunk : result.chunks) {
    message.add_finite(chunk.finite);
    message.add_num_logprobs(chunk.num_logprobs);
  }
  for (const TokenLogprob& entry : result.logprobs) {
    message.add_tokens(entry.token);
    message.add_logprobs(entry.logprob);
  }
}

absl::Status FromProto(const pb::StepResponse& message, StepResult& result) {
  if (message.failure_code() != 0) {
    return {static_cast<absl::StatusCode>(message.failure_code()), message.failure()};
  }
  if (message.finite_size() != message.num_logprobs_size() ||
      message.tokens_size() != message.logprobs_size()) {
    return Invalid("a step's reply has parallel lists that differ in length");
  }
  result.step = StepId(message.step());
  result.chunks.resize(message.finite_size());
  for (int i = 0; i < message.finite_size(); ++i) {
    result.chunks[i] = {message.finite(i), message.num_logprobs(i)};
  }
  result.logprobs.resize(message.tokens_size());
  for (int i = 0; i < message.tokens_size(); ++i) {
    result.logprobs[i] = {message.tokens(i), message.logprobs(i)};
  }
  return absl::OkStatus();
}

void ToProto(const Release& release, pb::FinishAndReleaseRequest& message) {
  message.Clear();
  message.set_epoch(release.epoch.value());
  message.set_after_step(release.after_step.value());
  for (const SequenceId sequence : release.sequences) message.add_sequences(sequence.value());
}

void FromProto(const pb::FinishAndReleaseRequest& message, Release& release) {
  release.epoch = Epoch(message.epoch());
  release.after_step = StepId(message.after_step());
  release.sequences.clear();
  for (const uint64_t sequence : message.sequences()) release.sequences.emplace_back(sequence);
}

void ToProto(const WorkerState& state, pb::GetStateResponse& message) {
  message.set_pid(state.pid);
  message.set_device(state.device);
  message.set_num_sequences(state.num_sequences);
  message.set_num_blocks_held(state.num_blocks_held);
  message.set_last_step(state.last_step.value());
}

void FromProto(const pb::GetStateResponse& message, WorkerState& state) {
  state = {.pid = message.pid(),
           .device = message.device(),
           .num_sequences = message.num_sequences(),
           .num_blocks_held = message.num_blocks_held(),
           .last_step = StepId(message.last_step())};
}

void ToProto(const WeightDigest& digest, pb::WeightDigest& message) {
  message.set_held(digest.held);
  message.set_share(digest.share);
}

void FromProto(const pb::WeightDigest& message, WeightDigest& digest) {
  digest = {.held = message.held(), .share = message.share()};
}

}  // namespace cistern

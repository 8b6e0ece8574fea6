// Gives every logit of some texts, from the loader, the decoder and the CPU's kernels that a worker
// has. The API gives only the top few.
//
//   logits_driver MODEL QUANTIZATION KV_CACHE_DTYPE THREADS
//
// It reads a text from each line of stdin, as token ids. It writes a line with the weights' bytes
// in memory, the seconds that they took to load and the vocabulary's size, and then the logits in
// f32.
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "common/model/memory/worker_memory.h"
#include "kernels/cpu/cpu_backend.h"
#include "scheduler/plan/arithmetic.h"
#include "worker/model/decoder.h"
#include "worker/model/weight_loader.h"
#include "worker/runtime/host_arena.h"
#include "worker/runtime/loaded_model.h"

namespace cistern {
namespace {

constexpr int kMaxTextTokens = 512;

Capacity CapacityFor(const ModelLayout& model, std::span<const std::string> words) {
  const std::map<std::string, Quantization> quantizations = {{"none", Quantization::kNone},
                                                             {"int8", Quantization::kInt8},
                                                             {"int4", Quantization::kInt4},
                                                             {"fp8", Quantization::kFp8}};
  const std::map<std::string, KvFormat> kv_formats = {{"auto", KvFormat::kF16},
                                                      {"f32", KvFormat::kF32},
                                                      {"int8", KvFormat::kInt8},
                                                      {"fp8", KvFormat::kFp8}};
  const SizingFlags flags = {.kv_format = kv_formats.at(words[1]),
                             .quantization = quantizations.at(words[0])};
  return {.num_blocks = BlocksFor(kMaxTextTokens),
          .max_model_len = kMaxTextTokens,
          .max_num_seqs = 1,
          .max_num_batched_tokens = kMaxTextTokens,
          .num_threads = std::stoi(words[2]),
          .kv_format = flags.kv_format,
          .cpu_arithmetic = CpuArithmeticFor(model, flags),
          .quantization = flags.quantization};
}

// Runs a text in one step, and returns the logprob of its first token after its last.
absl::StatusOr<float> RunText(std::span<const TokenId> tokens, Decoder& decoder) {
  const auto num_rows = static_cast<int>(tokens.size());
  if (num_rows == 0 || num_rows > kMaxTextTokens) return Invalid("a text has {} tokens", num_rows);
  std::vector<BlockId> blocks(BlocksFor(num_rows));
  for (int i = 0; i < std::ssize(blocks); ++i) blocks[i] = BlockId(i);
  const BatchSequence sequence = {.num_rows = num_rows, .block_table = blocks.data()};
  const int last_row = num_rows - 1;
  const ScoreRow request = {.target = tokens.front()};
  RowLogprobs scored;
  RETURN_IF_ERROR(decoder.Run({.batch = {&sequence, 1},
                               .tokens = tokens,
                               .scored_rows = {&last_row, 1},
                               .score_requests = {&request, 1},
                               .scored = {&scored, 1}}));
  return scored.chosen.logprob;
}

double LogprobOf(TokenId token, std::span<const float> logits) {
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - logits[token]);
  return -std::log(sum);
}

// Sampling leaves a tile's rows of logits whole.
std::vector<float> LogitsOf(Tensor x, const Matrix& head, std::span<float> tile, Backend& backend) {
  const std::vector<SampleRow> requests(kLogitsTileRows, {.rules = {.temperature = 0}});
  std::vector<RowLogprobs> results(kLogitsTileRows);
  std::vector<float> logits;
  for (int first = 0; first < x.rows; first += kLogitsTileRows) {
    const int count = std::min(kLogitsTileRows, x.rows - first);
    backend.Sample(x.Rows(first, count), head, std::span(requests).first(count),
                   /*pool_tokens=*/{}, tile, results);
    for (int row = 0; row < count; ++row) {
      const std::span<float> own = tile.subspan(LogitsTileFloats(head.rows, row), head.rows);
      logits.insert(logits.end(), own.begin(), own.end());
    }
  }
  return logits;
}

// A step that scores leaves the head's input for every row in the operand buffer. The decoder's own
// logprob shows that this is still so.
absl::Status WriteLogits(Decoder& decoder, const Matrix& head, const DecoderBuffers& buffers,
                         Backend& backend) {
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<TokenId> tokens(std::istream_iterator<TokenId>(words), {});
    ASSIGN_OR_RETURN(const float logprob, RunText(tokens, decoder));
    const Tensor x = {buffers.operand.data(), DType::kF32, static_cast<int>(tokens.size()),
                      head.cols};
    const std::vector<float> logits = LogitsOf(x, head, buffers.logits_tile, backend);
    if (std::abs(LogprobOf(tokens.front(), std::span(logits).last(head.rows)) - logprob) > 1e-3) {
      return absl::InternalError("these logits are not the decoder's");
    }
    if (std::fwrite(logits.data(), sizeof(float), logits.size(), stdout) != logits.size()) {
      return absl::DataLossError("cannot write");
    }
  }
  return absl::OkStatus();
}

absl::Status RunDriver(std::span<const std::string> words) {
  ASSIGN_OR_RETURN(const ModelLayout model, InspectModel(words[0]));
  const Capacity capacity = CapacityFor(model, words.subspan(1));
  const ArenaLayout layout = LayOutArena(model, capacity);
  ASSIGN_OR_RETURN(const std::unique_ptr<Arena> arena, MakeHostArena(layout.releasable));
  const auto backend = MakeCpuBackend(capacity, layout.backend_scratch.In(arena->bytes()));

  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const ModelWeights weights,
                   LoadWeights(model, capacity, arena->bytes(), *backend));
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  fmt::print("{} {} {}\n", WorkerMemoryFor(model, capacity).weights, taken.count(),
             weights.head.rows);

  const DecoderBuffers buffers = BuffersIn(arena->bytes(), layout, capacity);
  Decoder decoder(model.spec, weights, buffers, *backend);
  return WriteLogits(decoder, weights.head, buffers, *backend);
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const absl::Status status = cistern::RunDriver(std::vector<std::string>(argv + 1, argv + argc));
  if (!status.ok()) fmt::print(stderr, "{}\n", cistern::MessageOf(status));
  return status.ok() ? 0 : 1;
}

#include "kernels/cuda/staging.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>

#include "common/check.h"
#include "common/model/memory/cuda_needs.h"
#include "kernels/row_masks.h"

namespace cistern::cuda {
namespace {

static_assert(sizeof(RowPlace) == kRowPlaceBytes && sizeof(CutRow) == kCutRowBytes);
static_assert(sizeof(AttentionItem) == kAttentionItemBytes);

// A list that the host fills in and the device reads.
template <typename T>
struct List {
  std::span<const T> on_device() const { return {device, host.size()}; }

  std::span<T> host;
  const T* device = nullptr;
};

class Writer {
 public:
  explicit Writer(const Mirror& mirror) : mirror_(mirror) {}

  template <typename T>
  List<T> Take(size_t count, const T& padding = {}) {
    const size_t offset = RoundUp(size_, alignof(T));
    size_ = offset + (count * sizeof(T));
    CISTERN_CHECK(size_ <= mirror_.host.size());
    const std::span host(reinterpret_cast<T*>(mirror_.host.data() + offset), count);
    std::ranges::uninitialized_fill(host, padding);
    return {host, reinterpret_cast<const T*>(mirror_.device + offset)};
  }

  template <typename T>
  List<T> Copy(std::span<const T> items, size_t padded_count = 0, const T& padding = {}) {
    const List<T> list = Take(std::max(items.size(), padded_count), padding);
    std::ranges::copy(items, list.host.begin());
    return list;
  }

  size_t size() const { return size_; }

 private:
  Mirror mirror_;
  size_t size_ = 0;
};

const BlockId* StageBlockTable(const BlockId* block_table, int num_tokens, Writer& writer) {
  return writer.Copy(std::span(block_table, BlocksFor(num_tokens))).device;
}

// The lists of fixed length come before the block tables.
BatchPlan StageBatch(Batch batch, const StepShape& shape, const CutRules& rules, Writer& writer) {
  const ContextCuts cuts(batch, shape.rows, shape.decodes, rules);
  const ContextCuts::Sizes sizes = cuts.sizes();
  const auto places = writer.Take<RowPlace>(shape.rows);
  const auto decode = writer.Take<AttentionItem>(sizes.decode_items);
  const auto prefill = writer.Take<AttentionItem>(sizes.prefill_items);
  const auto cut_rows = writer.Take<CutRow>(sizes.cut_rows);

  for (const BatchSequence& sequence : batch) {
    const BlockId* block_table =
        StageBlockTable(sequence.block_table, sequence.position + sequence.num_rows, writer);
    for (int i = 0; i < sequence.num_rows; ++i) {
      places.host[sequence.first_row + i] = {.block_table = block_table,
                                             .position = sequence.position + i};
    }
  }
  const int most_rows = cuts.Write(places.host, {decode.host, prefill.host, cut_rows.host});
  return {.places = places.device,
          .decode = decode.on_device(),
          .prefill = prefill.on_device(),
          .most_prefill_rows = most_rows,
          .cut_rows = cut_rows.on_device()};
}

void StageListsOf(SampleRow& request, Writer& writer) {
  request.logit_bias = writer.Copy(request.logit_bias).on_device();
  request.banned_tokens = writer.Copy(request.banned_tokens).on_device();
  request.block_table = request.rules.has_penalties()
                            ? StageBlockTable(request.block_table, request.position, writer)
                            : nullptr;
}

}  // namespace

int PaddedRows(int rows, const Capacity& capacity) {
  if (rows == 0) return 0;
  // Powers of two up to 8. Then eight lengths for each doubling, but none closer than 8.
  const int ceiling = static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
  const int spacing = std::max(std::min(ceiling, 8), ceiling / 16);
  return std::min(RoundUp(rows, spacing), capacity.max_num_batched_tokens);
}

StepShape ShapeOf(const StepViews& step, const Capacity& capacity) {
  const auto padded = [&](size_t rows) { return PaddedRows(static_cast<int>(rows), capacity); };
  const size_t rows = step.tokens.size();
  return {
      .rows = padded(rows),
      .scored = padded(step.scored.size()),
      .sampled = padded(step.sampled.size()),
      .decodes = step.batch.size() == rows && step.sampled.size() == rows && step.scored.empty()};
}

StagedStep Stage(const StepViews& step, const StepShape& shape, const CutRules& cut_rules,
                 const Mirror& inputs, const Mirror& outputs) {
  Writer writer(inputs);
  StagedStep staged = {.shape = shape};
  StepViews& views = staged.views;
  views.batch = step.batch;
  views.tokens = writer.Copy(step.tokens, shape.rows).on_device();
  views.scored_rows = writer.Copy(step.scored_rows, shape.scored).on_device();
  views.score_requests =
      writer.Copy(step.score_requests, shape.scored, {.num_top = kPaddingRequest}).on_device();
  views.sampled_rows = writer.Copy(step.sampled_rows, shape.sampled).on_device();
  const List<SampleRow> draws =
      writer.Copy(step.sample_requests, shape.sampled, {.num_top = kPaddingRequest});
  views.sample_requests = draws.on_device();
  staged.plan = StageBatch(step.batch, shape, cut_rules, writer);
  for (SampleRow& draw : draws.host.first(step.sample_requests.size())) StageListsOf(draw, writer);
  staged.host_sample_requests = draws.host;
  if (step.masks != nullptr) {
    for (const int request : step.masks->requests) draws.host[request].num_top = kPaddingRequest;
  }
  staged.input_bytes = writer.size();

  const std::span results(reinterpret_cast<RowLogprobs*>(outputs.device),
                          shape.sampled + shape.scored);
  CISTERN_CHECK(results.size_bytes() <= outputs.host.size());
  views.sampled = results.first(shape.sampled);
  views.scored = results.last(shape.scored);
  staged.output_bytes = results.size_bytes();
  return staged;
}

MaskedDraws StageMaskedDraws(const StepViews& step, const StagedStep& staged, int first, int count,
                             int vocab_size, const Mirror& room) {
  Writer writer(room);
  std::array<const uint32_t*, kMaxCudaDrawRows> sources{};  // A mask that rows share is sent once.
  const List<SampleRow> rows = writer.Take<SampleRow>(count, {.num_top = kPaddingRequest});
  const List<const uint32_t*> masks = writer.Take<const uint32_t*>(count);
  for (int i = 0; i < count; ++i) {
    if (!step.masks->AnyOf(first + i)) continue;
    const SampleRow& request = step.sample_requests[first + i];
    rows.host[i] = staged.host_sample_requests[first + i];
    rows.host[i].num_top = request.num_top;
    const std::span<const uint32_t> mask = step.masks->Of(first + i);
    if (mask.empty()) continue;
    if (BansUnder(mask, request, vocab_size).empty()) rows.host[i].banned_tokens = {};
    const auto sent = std::span(sources).first(i);
    const auto same = std::ranges::find(sent, mask.data()) - sent.begin();
    masks.host[i] = same < i ? masks.host[same] : writer.Copy(mask).device;
    sources[i] = mask.data();
  }
  return {.rows = rows.device,
          .masks = masks.device,
          .bytes = RoundUp(writer.size(), alignof(SampleRow))};
}

void Unstage(const StagedStep& staged, const Mirror& outputs, const StepViews& step) {
  const auto* results = reinterpret_cast<const RowLogprobs*>(outputs.host.data());
  std::copy_n(results, step.sampled.size(), step.sampled.begin());
  std::copy_n(results + staged.views.sampled.size(), step.scored.size(), step.scored.begin());
}

}  // namespace cistern::cuda

// Lets Python tests see the values of any model's weights, as the loader reads them. For each part
// of each weight it prints a line with tabs between the tensor's name, the part's first row in it,
// its rows, its columns and its bytes in memory, and then its values in f32. With --expected
// it prints only the lines, from the settings alone.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <string_view>
#include <vector>

#include "common/model/checkpoint.h"
#include "common/model/part_reader.h"
#include "common/model/quantized/column_cut.h"
#include "common/quant_row.h"
#include "common/stored_number.h"

namespace cistern {
namespace {

// Turns one row, as it is read, into values in the model's order.
class RowDecoder {
 public:
  RowDecoder(const WeightPart& part, int cols) : part_(part), values_(cols) {}

  absl::Status Prepare(std::span<const InputFile> files) {
    if (part_.quantized == nullptr || !part_.quantized->traits().has_scattered_spans) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::vector<int> spans, part_.quantized->ReadColumnSpans(files));
    return cut_.emplace(part_.quantized->traits(), 0, values_.size()).Gather(spans);
  }

  std::span<const float> Decode(std::span<const std::byte> row) {
    if (part_.quantized == nullptr) {
      stored::WithStoredType(part_.format, [&]<typename Stored>(Stored) {
        for (size_t i = 0; i < values_.size(); ++i) values_[i] = stored::Load<Stored>(row, i);
      });
    } else if (!cut_) {
      Dequantize(row, part_.quantized->traits().format, values_);
    } else {
      std::vector<std::byte> gathered(UnpackedRowBytes(cut_->stored_format(), cut_->stored_cols()));
      std::vector<float> in_order(cut_->stored_cols());
      cut_->Apply(row, gathered);
      Dequantize(gathered, cut_->stored_format(), in_order);
      for (size_t i = 0; i < in_order.size(); ++i) {
        if (cut_->input_order()[i] >= 0) values_[cut_->input_order()[i]] = in_order[i];
      }
    }
    return values_;
  }

 private:
  const WeightPart& part_;
  std::optional<ColumnCut> cut_;
  std::vector<float> values_;
};

void PrintLine(const WeightPart& part, int cols) {
  const int64_t packed_bytes = part.quantized == nullptr
                                   ? BytesOf(part.format, cols)
                                   : PackedRowBytes(part.quantized->traits().format, cols);
  fmt::print("{}\t{}\t{}\t{}\t{}\n", part.name, part.first_tensor_row, part.rows, cols,
             part.rows * packed_bytes);
}

absl::Status DumpPart(std::span<const InputFile> files, const WeightPart& part, int cols) {
  PrintLine(part, cols);
  RowDecoder decoder(part, cols);
  RETURN_IF_ERROR(decoder.Prepare(files));
  constexpr int kBatchRows = 37;  // So that batches start anywhere in a head or a packed word.
  const int64_t row_bytes = RowBytesAsRead(part, cols);
  for (int first = 0; first < part.rows; first += kBatchRows) {
    std::vector<std::byte> rows(std::min(kBatchRows, part.rows - first) * row_bytes);
    RETURN_IF_ERROR(ReadRows(files, part, first, cols, rows));
    for (size_t at = 0; at < rows.size(); at += row_bytes) {
      const std::span<const float> values = decoder.Decode(std::span(rows).subspan(at));
      if (std::fwrite(values.data(), values.size_bytes(), 1, stdout) != 1) {
        return absl::DataLossError("cannot write");
      }
    }
  }
  return absl::OkStatus();
}

absl::Status DumpWeights(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const ModelLayout model, InspectModel(path));
  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll(model.files));
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) RETURN_IF_ERROR(DumpPart(files, part, weight.cols));
  }
  return absl::OkStatus();
}

absl::Status PrintExpected(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const ModelLayout model, InspectModelConfig(path));
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) PrintLine(part, weight.cols);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) {
  const bool is_expected = argc == 3 && std::string_view(argv[2]) == "--expected";
  if (argc != 2 && !is_expected) return 2;
  const absl::Status status =
      is_expected ? cistern::PrintExpected(argv[1]) : cistern::DumpWeights(argv[1]);
  if (!status.ok()) fmt::print(stderr, "{}\n", cistern::MessageOf(status));
  return status.ok() ? 0 : 1;
}

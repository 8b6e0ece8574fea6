// The start-up checks of kernels that nothing can replace. CMake runs this again with each fault
// that one of them must find.
#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "common/quant_row.h"
#include "tests/kernels/backend_fixture.h"

namespace cistern {
namespace {

std::string_view PlantedFault() {
  const char* broken = std::getenv("GPUSIM_BREAK");
  return broken == nullptr ? "" : broken;
}

class RefusalsTest : public BackendTest {
 protected:
  RefusalsTest() {
    spec().vocab_size = 256;
    capacity().max_num_batched_tokens = capacity().max_num_seqs;
  }

  absl::Status StartWith(KvFormat format, int head_size) {
    spec().layers.front().mixer.head_size = head_size;
    capacity().kv_format = format;
    const std::span<std::byte> scratch = Allocate(test_device::ScratchBytes(spec(), capacity()));
    return test_device::MakeBackend(GetParam(), spec(), capacity(), scratch).status();
  }
};
CISTERN_TEST_EVERY_BACKEND(RefusalsTest);

// The kernel that writes codes takes a square root, and int8 codes are widened with prmt.
TEST_P(RefusalsTest, WrongKvCodesAreRefused) {
  const std::string_view fault = PlantedFault();
  if (fault == "f32-sums") GTEST_SKIP() << "attention does not use cuBLAS";
  const absl::Status expected =
      fault.empty()
          ? absl::OkStatus()
          : absl::FailedPreconditionError(
                "the 8-bit KV cache gave wrong results on this GPU; leave out --kv-cache-dtype");
  for (const int head_size : {64, 96, 128, 256}) {
    SCOPED_TRACE(head_size);
    EXPECT_EQ(StartWith(KvFormat::kInt8, head_size), expected);
    if (fault != "prmt") {
      EXPECT_EQ(StartWith(KvFormat::kFp8, head_size), expected);
    }
  }
}

TEST_P(RefusalsTest, WrongQuantizedLogitsAreRefused) {
  const bool is_wrong = PlantedFault() == "f32-sums";
  if (!is_wrong && !PlantedFault().empty()) GTEST_SKIP() << "the fault is for the KV cache";
  spec().layers.front().mixer.head_size = 64;
  Matrix matrix = {.format = StorageFormat::kQuantized,
                   .rows = 32,
                   .cols = 64,
                   .quant = {.code = CodeType::kInt8, .span = 32}};
  const std::vector<std::byte> packed(
      PackedMatrixBytes(matrix.rows, matrix.cols, matrix.format, matrix.quant));
  matrix.data = UploadList(packed).data();
  const std::vector<std::byte> row(UnpackedRowBytes(matrix.quant, matrix.cols));
  const absl::Status status = backend().PackRows(row, /*first_row=*/0, matrix);
  EXPECT_EQ(status.ok(), !is_wrong) << status;
  EXPECT_EQ(absl::IsFailedPrecondition(status), is_wrong) << status;
}

}  // namespace
}  // namespace cistern

#include "common/model/weights_check.h"

#include <utility>

#include "common/model/shard.h"

namespace cistern {

WeightsCheck::WeightsCheck(std::filesystem::path model_dir, int num_ranks)
    : model_dir_(std::move(model_dir)),
      files_stamp_(StampOfFiles(model_dir_)),
      expected_(num_ranks) {}

absl::Status WeightsCheck::Check(int rank, const LoadReport& report,
                                 absl::FunctionRef<absl::Status()> check_stop) {
  std::optional<WeightDigest>& expected = expected_[rank];
  if (expected && report.digest != *expected) {
    return absl::DataLossError(
        "what it loaded is not the model that the scheduler has: the weights have changed since "
        "the server started. Put the old files back, or start the server again for the new ones");
  }
  if (!expected && !AreSameFiles(report.files_stamp, files_stamp_)) {
    ASSIGN_OR_RETURN(const ModelLayout model, InspectModel(model_dir_));
    ASSIGN_OR_RETURN(const ModelLayout shard,
                     ShardOf(model, rank, static_cast<int>(expected_.size())));
    ASSIGN_OR_RETURN(const WeightDigest own, ReadDigest(shard, check_stop));
    if (report.digest != own) {
      return absl::DataLossError(fmt::format(
          "what it loaded is not the model that the scheduler has in {}: its copy of the weights "
          "differs, or a file changed while it was read. Make the files the same, and start again",
          model_dir_.string()));
    }
  }
  expected = report.digest;
  return absl::OkStatus();
}

uint64_t WeightsCheck::model_digest() const {
  uint64_t sum = 0;
  for (const std::optional<WeightDigest>& rank : expected_)
    sum += rank.value_or(WeightDigest()).share;
  return sum;
}

}  // namespace cistern

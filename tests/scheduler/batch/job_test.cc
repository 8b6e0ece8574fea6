#include "scheduler/batch/job.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

// Echoes each body. Attempts end in a random order, and a share of them fail in a way that is
// retryable. Like the engine, it can hold only so many replies that are running or unread.
class FakeRunner final : public Runner {
 public:
  FakeRunner(int max_held, double failing_share, unsigned seed)
      : max_held_(max_held), fails_(failing_share), random_(seed) {}

  const Model& model() const override { return model_; }

  absl::StatusOr<std::unique_ptr<Attempt>> Start(std::string_view /*url*/, std::string_view body,
                                                 std::function<void()> on_end) override {
    if (num_held_ == max_held_) return absl::ResourceExhaustedError("full");
    most_held = std::max(most_held, ++num_held_);
    running_.emplace(random_(), std::move(on_end));
    return std::make_unique<Echo>(*this, std::string(body));
  }

  void EndSome() {
    for (int i = 0; i < 3 && !running_.empty(); ++i) running_.extract(running_.begin()).mapped()();
  }

  int most_held = 0;

 private:
  struct Echo final : Attempt {
    Echo(FakeRunner& owner, std::string text) : runner(owner), body(std::move(text)) {}
    ~Echo() override { --runner.num_held_; }

    absl::StatusOr<Answer> TakeAnswer() override {
      if (runner.fails_(runner.random_)) return absl::UnavailableError("down");
      return Answer();
    }
    absl::StatusOr<std::string> NextPiece() override { return std::exchange(body, {}); }

    FakeRunner& runner;
    std::string body;
  };

  const Model model_{.name = "fake", .max_request_bytes = 64 * kKiB, .max_num_seqs = 8};
  const int max_held_;
  int num_held_ = 0;
  std::bernoulli_distribution fails_;
  std::mt19937 random_;
  std::multimap<uint64_t, std::function<void()>> running_;
};

class JobTest : public ::testing::Test {
 protected:
  absl::Status Run(FakeRunner& runner, int num_rows, std::chrono::milliseconds retry_timeout) {
    std::string prompts;
    for (int i = 0; i < num_rows; ++i) prompts += std::to_string(i) + "\n";
    WriteFile(dir_.path() / "in.txt", prompts);
    ASSIGN_OR_RETURN(const auto input,
                     BatchInput::Open(dir_.path() / "in.txt", std::nullopt, "UTF-8"));
    ASSIGN_OR_RETURN(OutputFile output, OutputFile::Open(dir_.path() / "out", input->file()));
    RETURN_IF_ERROR(output.Keep(0, [] { return false; }));
    RETURN_IF_ERROR(output.Begin());
    RowReader rows(*input, runner.model().max_request_bytes);
    ProgressMeter progress({}, num_rows, /*draws_bar=*/false);
    SuccessHistory successes;
    const auto each_turn = [&runner] {
      runner.EndSome();
      return absl::OkStatus();
    };
    return Job({.retry_timeout = retry_timeout, .check_stop = each_turn}, rows, runner, output,
               progress, successes)
        .Run();
  }

  void ExpectEachOnceInOrder(int num_rows) const {
    std::ifstream file(dir_.path() / "out");
    int count = 0;
    for (std::string line; std::getline(file, line); ++count) {
      ASSERT_EQ(nlohmann::json::parse(line)["response"]["body"]["prompt"], std::to_string(count));
    }
    EXPECT_EQ(count, num_rows);
  }

 private:
  TempDir dir_;
};

TEST_F(JobTest, RowsThatEndInAnyOrderAndAreRetriedAreWrittenOnceInOrder) {
  FakeRunner runner(/*max_held=*/1000, /*failing_share=*/0.2, /*seed=*/1);
  ASSERT_THAT(Run(runner, 300, std::chrono::minutes(1)), IsOk());
  ExpectEachOnceInOrder(300);
  EXPECT_GE(runner.most_held, 2 * runner.model().max_num_seqs);
}

TEST_F(JobTest, LaterRepliesNeverHoldTheMemoryThatAnEarlierRowNeeds) {
  FakeRunner runner(/*max_held=*/5, /*failing_share=*/0.1, /*seed=*/2);
  ASSERT_THAT(Run(runner, 200, std::chrono::seconds(20)), IsOk());
  ExpectEachOnceInOrder(200);
}

TEST_F(JobTest, EndlessRefusalsEndTheJobAndMakeNoErrorRow) {
  FakeRunner runner(/*max_held=*/1000, /*failing_share=*/1, /*seed=*/3);
  EXPECT_THAT(Run(runner, 10, std::chrono::milliseconds(1)), FailsWith("--retry-timeout: down"));
  ExpectEachOnceInOrder(0);
}

}  // namespace
}  // namespace cistern

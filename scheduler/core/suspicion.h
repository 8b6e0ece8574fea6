#pragma once

namespace cistern {

// Tracks whether one sequence is what crashes the workers. A sequence that was in the step at two
// crashes becomes a suspect, and runs alone. After three more crashes it is guilty. It is cleared
// by a few steps that take it further than it has ever been, so crashes with another cause do not
// add up against a long answer.
class Suspicion {
 public:
  static constexpr int kCrashesToSuspect = 2;
  static constexpr int kCrashesAloneToConvict = 3;
  static constexpr int kStepsToClear = 4;

  bool suspect() const { return num_crashes_ >= kCrashesToSuspect; }
  bool guilty() const { return num_crashes_ >= kCrashesToSuspect + kCrashesAloneToConvict; }

  // Call this when the workers crash in a step that the sequence was in.
  void CountCrash() {
    ++num_crashes_;
    num_new_steps_ = 0;
  }
  void CountSuccess(int num_computed_tokens) {
    if (num_computed_tokens <= most_computed_tokens_) return;
    most_computed_tokens_ = num_computed_tokens;
    if (++num_new_steps_ == kStepsToClear) num_crashes_ = 0;
  }

 private:
  int num_crashes_ = 0;
  int num_new_steps_ = 0;  // Since the last crash.
  int most_computed_tokens_ = 0;
};

}  // namespace cistern

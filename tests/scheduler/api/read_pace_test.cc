#include "scheduler/api/read_pace.h"

#include <gtest/gtest.h>

namespace cistern {
namespace {

using std::chrono::seconds;

constexpr seconds kTimeout(30);
constexpr ReadPace::TimePoint kStart(std::chrono::hours(1));

// When a client that takes `gulp_bytes` every `period`, `num_gulps` times, is given up on.
int SecondsUntilCut(int64_t gulp_bytes, int period, int num_gulps, bool crowded = false) {
  ReadPace pace(kTimeout);
  for (int second = 0;; ++second) {
    const ReadPace::TimePoint now = kStart + seconds(second);
    pace.Note(gulp_bytes * std::min(second / period + 1, num_gulps), now);
    if (pace.HasStalled(kStart, now, crowded)) return second;
  }
}

TEST(ReadPace, AClientThatTakesNothingHasOneTimeout) { EXPECT_EQ(SecondsUntilCut(0, 1, 1), 30); }

// Two events of 150 bytes a second, through a library that reads 64 KiB at a time.
TEST(ReadPace, AClientThatReadsInGulpsIsServedToTheEnd) {
  EXPECT_GT(SecondsUntilCut(65'536, 218, 100), 218 * 100);
}

TEST(ReadPace, EarnedTimeIsBounded) {
  EXPECT_EQ(SecondsUntilCut(int64_t{1} << 40, 1, 1), 65 * 30);
  EXPECT_EQ(SecondsUntilCut(1'000'000, 1, 101), 100 + 65 * 30);
}

TEST(ReadPace, AClientThatTakesLittleAndOftenSavesNoTime) {
  ReadPace pace(kTimeout);
  for (int second = 1; second <= 600; ++second) {
    pace.NoteWhileBlocked(int64_t{600} * second, kStart + seconds(second));
  }
  EXPECT_FALSE(pace.HasStalled(kStart, kStart + seconds(600 + 30), /*crowded=*/false));
  EXPECT_TRUE(pace.HasStalled(kStart, kStart + seconds(600 + 35), /*crowded=*/false));
}

TEST(ReadPace, AFewMoreBytesDoNotCancelTheTimeForABuffer) {
  ReadPace pace(kTimeout);
  pace.NoteWhileBlocked(65'536, kStart);
  pace.NoteWhileBlocked(65'600, kStart + seconds(1));
  EXPECT_FALSE(pace.HasStalled(kStart, kStart + 16 * kTimeout, /*crowded=*/false));
}

TEST(ReadPace, OnACrowdedServerOnlyProgressCounts) {
  EXPECT_EQ(SecondsUntilCut(65'536, 218, 100, /*crowded=*/true), 30);
  EXPECT_EQ(SecondsUntilCut(100, 20, 11, /*crowded=*/true), 200 + 30);
}

}  // namespace
}  // namespace cistern

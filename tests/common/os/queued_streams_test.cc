#include "common/os/queued_streams.h"

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "common/check.h"

namespace cistern {
namespace {

// So many that the last is still queued when the process ends.
void QueueLines() {
  QueueStderr();
  for (int line = 0; line < 1000; ++line) std::fputs(".", stderr);
}

TEST(QueuedStreamsDeathTest, TheCauseOfAnAbortIsWritten) {
  const auto fail = [] {
    QueueLines();
    FailCheck("the cause", "file", 1);
  };
  EXPECT_EXIT(fail(), testing::KilledBySignal(SIGABRT), "broken invariant: the cause");
}

TEST(QueuedStreamsDeathTest, CerrKeepsItsPlaceAndIsWrittenAtExit) {
  const auto leave = [] {
    QueueLines();
    std::cerr << "last";
    std::exit(3);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(3), "\\.last$");
}

}  // namespace
}  // namespace cistern

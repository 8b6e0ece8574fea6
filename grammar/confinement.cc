#include "grammar/confinement.h"

#include <sys/resource.h>
#include <sys/time.h>

#include <algorithm>

#include "common/check.h"
#include "common/units.h"

namespace cistern {
namespace {

void Limit(auto resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(value, limit.rlim_max);
  CISTERN_CHECK(setrlimit(resource, &limit) == 0);
}

}  // namespace

void LimitMemory(int64_t bytes) {
  Limit(RLIMIT_AS, bytes);
  Limit(RLIMIT_STACK, 8 * kMiB);
  Limit(RLIMIT_CORE, 1);  // Unlike 0, this also stops a dump that is piped to a program.
}

void LimitCpuTime(std::chrono::milliseconds time) {
  const itimerval timer{.it_value = {time.count() / 1000, time.count() % 1000 * 1000}};
  CISTERN_CHECK(setitimer(ITIMER_PROF, &timer, nullptr) == 0);
}

}  // namespace cistern

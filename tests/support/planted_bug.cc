// `planted_bug NAME` commits that bug and exits with 0. scripts/test_sanitizers.sh checks that the
// sanitizers turn each into a failure.
#include <atomic>
#include <limits>
#include <string_view>
#include <thread>
#include <vector>

int main(int argc, char** argv) {
  const std::string_view bug = argc > 1 ? argv[1] : "";
  std::vector<int> numbers(argc);
  volatile int* const first = numbers.data();
  if (bug == "heap-overflow") {
    first[argc] = 1;
  } else if (bug == "integer-overflow") {
    *first = argc + std::numeric_limits<int>::max();
  } else if (bug == "race") {
    // A relaxed flag puts the writes one after the other, without synchronising them.
    std::atomic<bool> written = false;
    const std::jthread other([&] {
      *first = 1;
      written.store(true, std::memory_order_relaxed);
    });
    while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
    *first = 2;
  }
  return 0;
}

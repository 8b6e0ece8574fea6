#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "scheduler/text/jinja/error.h"
#include "scheduler/text/jinja/render_limits.h"

namespace cistern::jinja {

// Counts the steps and the memory of one render against its limits, and throws Error at a limit.
// Memory is counted before it is allocated. Not thread-safe.
class Budget {
 public:
  explicit Budget(const Limits& limits) : limits_(limits) {}

  void Spend(size_t steps) {
    steps_ += static_cast<int64_t>(steps);
    if (steps_ > limits_.max_steps) FailLimit("rendering takes over {} steps", limits_.max_steps);
  }
  void SpendOnBytes(size_t bytes) { Spend(1 + bytes / 32); }
  void SpendOnItems(size_t items) { Spend(1 + items / 4); }

  // Positions in a string have 32 bits.
  size_t max_text_bytes() const { return std::clamp<int64_t>(limits_.max_text_bytes, 0, kGiB); }

 private:
  friend class Charge;

  Limits limits_;
  int64_t steps_ = 0;
  int64_t live_bytes_ = 0;
};

// Memory that counts against a budget until this is destroyed. The budget must outlive it.
class Charge {
 public:
  Charge() = default;
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge() {
    if (budget_ != nullptr) budget_->live_bytes_ -= bytes_;
  }

  void Add(Budget& budget, size_t bytes) {
    budget_ = &budget;
    bytes_ += static_cast<int64_t>(bytes);
    budget.live_bytes_ += static_cast<int64_t>(bytes);
    if (budget.live_bytes_ > budget.limits_.max_live_bytes) {
      FailLimit("rendering needs over {} bytes of memory", budget.limits_.max_live_bytes);
    }
  }

  // Gives a string or a vector this capacity. Both buffers count while the contents move.
  template <typename Container>
  void Reserve(Budget& budget, Container& container, size_t capacity) {
    constexpr size_t kItemBytes = sizeof(typename Container::value_type);
    const auto old_bytes = static_cast<int64_t>(container.capacity() * kItemBytes);
    Add(budget, capacity * kItemBytes);
    Container larger;  // A string that reserved in place could take twice its old size instead.
    larger.reserve(capacity);
    if constexpr (kItemBytes == 1) {
      larger.append(container);
    } else {
      for (auto& item : container) larger.push_back(std::move(item));
    }
    container.swap(larger);
    bytes_ -= old_bytes;
    budget.live_bytes_ -= old_bytes;
  }

  template <typename Vector>
  void Push(Budget& budget, Vector& vector, Vector::value_type item) {
    if (vector.size() == vector.capacity()) Reserve(budget, vector, 2 + vector.size() * 3 / 2);
    vector.push_back(std::move(item));
  }

  bool BelongsTo(const Budget& budget) const { return budget_ == &budget; }

 private:
  Budget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace cistern::jinja

#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace cistern {

class ByteBudget;

// Bytes taken from a budget, and given back when this is destroyed.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept;
  Charge& operator=(Charge&& other) noexcept;
  ~Charge() { ShrinkTo(0); }

  int64_t bytes() const { return bytes_; }

  // Gives back all but `bytes`. Never grows. This can run other holders' callbacks.
  void ShrinkTo(int64_t bytes);

 private:
  friend class ByteBudget;
  Charge(ByteBudget* budget, int64_t bytes) : budget_(budget), bytes_(bytes) {}

  ByteBudget* budget_ = nullptr;
  int64_t bytes_ = 0;
};

// A waiter's entry in a budget's queue. Destroying this leaves the queue.
class ChargeWaiter {
 public:
  ChargeWaiter() = default;
  ChargeWaiter(ChargeWaiter&& other) noexcept;
  ChargeWaiter& operator=(ChargeWaiter&& other) noexcept;
  ~ChargeWaiter();

 private:
  friend class ByteBudget;

  // The queue's sort key: the size of a small charge, or the largest integer for a large one, and
  // then a serial number. So small charges go smallest first, and large ones in order of arrival.
  using Ticket = std::pair<int64_t, uint64_t>;

  ChargeWaiter(ByteBudget* budget, Ticket ticket) : budget_(budget), ticket_(std::move(ticket)) {}

  ByteBudget* budget_ = nullptr;
  Ticket ticket_;
};

// A fixed number of bytes to share out. Thread-safe. It must outlive its charges and waiters.
class ByteBudget {
 public:
  struct Options {
    // Charges up to this size are small. They overtake large ones, smallest first, as long as they
    // leave enough free bytes for the first large one in the queue, which therefore cannot starve.
    // Large charges together never take the reserve.
    int64_t small_bytes = 0;
    int64_t small_reserve_bytes = 0;

    // The part of that reserve which only charges up to this size may take.
    int64_t tiny_bytes = 0;
    int64_t tiny_reserve_bytes = 0;

    // Freed memory stays resident in the heap's holes, where a larger buffer cannot reuse it. So
    // each time that this much has been given back, the holes go back to the system first.
    int64_t trim_bytes = std::numeric_limits<int64_t>::max();
  };

  explicit ByteBudget(int64_t total_bytes) : ByteBudget(total_bytes, Options()) {}
  ByteBudget(int64_t total_bytes, Options options) : total_bytes_(total_bytes), options_(options) {}

  // Takes the bytes if they are free now, whoever is waiting.
  std::optional<Charge> TryCharge(int64_t bytes);

  // Waits in the queue for the bytes, which must fit an empty budget, and then calls `on_charged`:
  // at once, or later on the thread that frees them. That call can race with the waiter's
  // destruction, so the callback must hold its target weakly, and only schedule work.
  [[nodiscard]] ChargeWaiter ChargeWhenFree(int64_t bytes, std::function<void(Charge)> on_charged);

  // Whether freeing a charge of this size would help a charge that is waiting.
  bool IsWanted(int64_t charged_bytes) const;

  int64_t total_bytes() const { return total_bytes_; }
  int64_t max_charge_bytes() const { return total_bytes_ - options_.small_reserve_bytes; }
  int64_t used_bytes() const;

 private:
  friend class Charge;
  friend class ChargeWaiter;

  using Ticket = ChargeWaiter::Ticket;

  struct Waiting {
    int64_t bytes;
    std::function<void(Charge)> on_charged;
  };
  using Queue = std::map<Ticket, Waiting>;

  void Shrink(int64_t from_bytes, int64_t to_bytes);
  void Withdraw(Ticket ticket);

  // These need the mutex.
  Queue::const_iterator FirstLarge() const;
  bool LargeOnesMayTake(int64_t bytes) const;
  bool MayTake(int64_t bytes) const;
  Queue::const_iterator NextToGrant() const;
  void Count(int64_t bytes, int sign);
  void GrantWaiting(std::unique_lock<std::mutex> lock);

  const int64_t total_bytes_;
  const Options options_;
  mutable std::mutex mutex_;
  int64_t used_bytes_ = 0;
  int64_t small_used_bytes_ = 0;  // Tiny charges included.
  int64_t tiny_used_bytes_ = 0;
  int64_t untrimmed_bytes_ = 0;
  uint64_t last_serial_ = 0;
  Queue waiting_;
  bool granting_ = false;
};

}  // namespace cistern

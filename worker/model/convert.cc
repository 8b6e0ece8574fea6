#include "worker/model/convert.h"

#include "common/stored_number.h"

namespace cistern {

using stored::F32;
using stored::Load;
using stored::Store;
using stored::WithStoredType;

// Widening goes backwards and narrowing forwards, so neither overwrites a number before reading it.
void ConvertInPlace(StorageFormat from, StorageFormat to, std::span<std::byte> buffer) {
  const size_t count = buffer.size() / sizeof(float);
  if (from != StorageFormat::kF32) {
    WithStoredType(from, [&]<typename Stored>(Stored) {
      for (size_t i = count; i-- > 0;) Store<F32>(Load<Stored>(buffer, i), buffer, i);
    });
  }
  if (to != StorageFormat::kF32) {
    WithStoredType(to, [&]<typename Stored>(Stored) {
      for (size_t i = 0; i < count; ++i) Store<Stored>(Load<F32>(buffer, i), buffer, i);
    });
  }
}

double SumOfSquares(StorageFormat format, std::span<const std::byte> numbers) {
  return WithStoredType(format, [&]<typename Stored>(Stored) {
    double sum = 0;
    for (size_t i = 0; i < numbers.size() / sizeof(Stored); ++i) {
      const double value = Load<Stored>(numbers, i);
      sum += value * value;
    }
    return sum;
  });
}

}  // namespace cistern

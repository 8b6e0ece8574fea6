// The decimal texts of the numbers that a schema allows.
#pragma once

#include <span>

#include "grammar/pieces/schema/schema.h"

namespace cistern::pieces {

// Validators divide in binary floating point, where 0.07 is no multiple of 0.01. They agree with
// decimal arithmetic only on divisors that both can write exactly.
bool IsExactDivisor(double divisor);

// `types` is kInteger, kFraction or both, and each divisor is exact. The texts have a bounded
// number of digits, and an exponent only if nothing else is asked of them.
Automaton NumberTexts(Types types, const Interval& interval, std::span<const double> divisors,
                      Effort& effort);

}  // namespace cistern::pieces

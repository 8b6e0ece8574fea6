// Arithmetic in single and double precision, and fma on 16-bit pairs. The .approx forms are within
// two units in the last place, which is closer than a GPU comes.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <string_view>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/half.h"
#include "tests/gpusim/ptx/decoder.h"
#include "tests/gpusim/ptx/lanewise.h"
#include "tests/gpusim/ptx/steps.h"

namespace cistern::gpusim {
namespace {

// If one operand is NaN, the result is the other. -0 is less than +0.
template <typename T>
T Minimum(T a, T b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

// Unlike std::exp2, this vectorises.
[[gnu::always_inline]] inline float Exp2(float x) {
  // Results that would be zero are handled separately, since underflow is slow on a CPU.
  const bool vanishes = x < -150;
  const float clamped = x >= -150 ? (x < 128 ? x : 128) : 0;
  const float whole = std::nearbyint(clamped);
  const float y = (clamped - whole) * std::numbers::ln2_v<float>;
  float series = 1;
  for (int n = 7; n > 0; --n) series = 1 + series * y * (1.0f / n);
  // In two steps, so that each factor is a normal number.
  const int exponent = static_cast<int>(whole);
  const auto power = [](int e) { return std::bit_cast<float>((e + 127) << 23); };
  const float result = series * power(exponent / 2) * power(exponent - exponent / 2);
  return std::isnan(x) ? x : vanishes ? 0 : result;
}

template <typename T>
Handler Exact(std::string_view opcode) {
  if (opcode == "add") return Lanewise([](T a, T b) { return a + b; });
  if (opcode == "sub") return Lanewise([](T a, T b) { return a - b; });
  if (opcode == "mul") return Lanewise([](T a, T b) { return a * b; });
  if (opcode == "div") return Lanewise([](T a, T b) { return a / b; });
  if (opcode == "fma" || opcode == "mad") {
    return Lanewise([](T a, T b, T c) { return std::fma(a, b, c); });
  }
  if (opcode == "rcp") return Lanewise([](T a) { return 1 / a; });
  if (opcode == "sqrt") return Lanewise([](T a) { return std::sqrt(a); });
  if (opcode == "abs") return Lanewise([](T a) { return std::abs(a); });
  if (opcode == "neg") return Lanewise([](T a) { return -a; });
  if (opcode == "min") return Lanewise([](T a, T b) { return Minimum(a, b); });
  if (opcode == "max") return Lanewise([](T a, T b) { return -Minimum(-a, -b); });
  if (opcode == "copysign") return Lanewise([](T a, T b) { return std::copysign(b, a); });
  return nullptr;
}

template <typename T>
Handler Approximate(std::string_view opcode) {
  if (opcode == "rcp" || opcode == "sqrt") return Exact<T>(opcode);
  if (opcode == "rsqrt") return Lanewise([](T a) { return 1 / std::sqrt(a); });
  if constexpr (sizeof(T) == 4) {
    // The manual defines it as a * (1/b), where the reciprocal of a huge b is zero.
    if (opcode == "div") {
      return Lanewise([](T a, T b) { return a * (std::abs(b) > 0x1p126f ? 0 / b : 1 / b); });
    }
    if (opcode == "ex2") return Lanewise([](T a) { return Exp2(a); });
    if (opcode == "lg2") return Lanewise([](T a) { return std::log2(a); });
    if (opcode == "sin") return Lanewise([](T a) { return std::sin(a); });
    if (opcode == "cos") return Lanewise([](T a) { return std::cos(a); });
    if (opcode == "tanh") return Lanewise([](T a) { return std::tanh(a); });
  }
  return nullptr;
}

template <typename T>
Handler TakeOperation(Statement& statement) {
  if (statement.opcode == "div") statement.Take("full");
  return statement.Take("approx") ? Approximate<T>(statement.opcode) : Exact<T>(statement.opcode);
}

// fma.rn on two pairs of 16-bit numbers. The sum is rounded to single precision on its way.
template <float (*kWiden)(uint32_t), uint32_t (*kNarrow)(float)>
constexpr Handler kPairFma = Lanewise([](uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [=](int shift) {
    return kNarrow(std::fma(kWiden(a >> shift), kWiden(b >> shift), kWiden(c >> shift))) << shift;
  };
  return half(0) | half(16);
});

bool DecodePairFma(Decoder& decoder, Statement& statement) {
  const bool is_f16 = statement.mnemonic == "fma.rn.f16x2";
  if (!is_f16 && statement.mnemonic != "fma.rn.bf16x2") return false;
  statement.modifiers.clear();
  const auto source = [&](int index) { return decoder.Source(statement.operand(index)); };
  decoder.Emit(is_f16 ? kPairFma<FromF16, ToF16<float>> : kPairFma<FromBf16, ToBf16>,
               decoder.Result(statement.operand(0)), {source(1), source(2), source(3)});
  return true;
}

}  // namespace

bool DecodeFloat(Decoder& decoder, Statement& statement) {
  if (DecodePairFma(decoder, statement)) return true;
  const int width = statement.TakeOneOf({"f32", "f64"});
  if (width < 0) return false;
  const Type type = width == 0 ? kF32 : kF64;
  const Handler run =
      type == kF32 ? TakeOperation<float>(statement) : TakeOperation<double>(statement);
  if (run == nullptr) Unsupported("this opcode");

  const FloatModifiers modifiers(statement);
  Reg sources[3] = {};
  for (size_t i = 1; i < std::min<size_t>(statement.operands.size(), 4); ++i) {
    const Reg value = decoder.Source(statement.operand(i));
    sources[i - 1] = modifiers.flush && type == kF32 ? Flushed(decoder, value) : value;
  }
  modifiers.Emit(decoder, run, type, decoder.Result(statement.operand(0)),
                 {sources[0], sources[1], sources[2]});
  return true;
}

}  // namespace cistern::gpusim

// What one thread computes, against the host's compiler and the host halves of CUDA's headers. This
// runs on a real GPU too.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "tests/gpusim/tests/device_array.h"

namespace cistern::gpusim {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename To, typename From>
__host__ __device__ To Bits(From value) {
  To bits;
  memcpy(static_cast<void*>(&bits), static_cast<const void*>(&value), sizeof(bits));
  return bits;
}

// A Function has `kCount` results of type `Out` for each input.
template <typename Function, typename In>
__global__ void Apply(const In* inputs, int count, typename Function::Out* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) Function::Run(inputs[i], out + i * Function::kCount);
}

template <typename Function, typename In>
auto OnDevice(const std::vector<In>& values) {
  const DeviceArray inputs(values);
  const DeviceArray<typename Function::Out> out(values.size() * Function::kCount);
  Apply<Function><<<values.size() / 128 + 1, 128>>>(inputs.get(), values.size(), out.get());
  return out.Read();
}

template <typename Function, typename In>
void ExpectSameAsHost(const std::vector<In>& values) {
  const auto results = OnDevice<Function>(values);
  for (size_t i = 0; i < values.size(); ++i) {
    typename Function::Out expected[Function::kCount];
    Function::Run(values[i], expected);
    for (int j = 0; j < Function::kCount; ++j) {
      ASSERT_EQ(results[i * Function::kCount + j], expected[j]) << "result " << j << " of " << i;
    }
  }
}

struct Pair {
  uint64_t a;
  uint64_t b;
};

template <typename T>
struct IntegerArithmetic {
  using Out = int64_t;
  static constexpr int kCount = 15;

  __host__ __device__ static void Run(Pair pair, Out* out) {
    const T a = pair.a;
    const T b = pair.b;
    const T divisor = b == 0 || b == static_cast<T>(-1) ? 3 : b;
    const int shift = pair.b % (8 * sizeof(T));
    const auto wrap = [](uint64_t value) { return static_cast<T>(value); };
    const Out results[kCount] = {
        static_cast<Out>(wrap(pair.a + pair.b)),
        static_cast<Out>(wrap(pair.a * pair.b - pair.b)),
        static_cast<Out>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b)),
        static_cast<Out>(a / divisor),
        static_cast<Out>(a % divisor),
        static_cast<Out>(a / 7),
        static_cast<Out>(a >> shift),
        static_cast<Out>(wrap(pair.a << shift)),
        static_cast<Out>(a < b ? a : b),
        static_cast<Out>((a >> 3 & 0x1f) ^ ~b),
        (a >= b) + 2 * (a == b),
        static_cast<int8_t>(a),
        static_cast<Out>(pair.a << 13 | pair.a >> 51),
        Bits<int32_t>(static_cast<float>(a)),
        Bits<int64_t>(static_cast<double>(a))};
    for (int i = 0; i < kCount; ++i) out[i] = results[i];
  }
};

TEST(ScalarSemanticsTest, IntegersOfEveryWidth) {
  std::vector<uint64_t> values = {0, 1, ~0ull, 0x7fff, 0x8000, 0x7fffffff, 0x80000000, 1ull << 63};
  std::mt19937_64 random(1);
  for (int i = 0; i < 32; ++i) values.push_back(random() >> i);
  std::vector<Pair> pairs;
  for (const uint64_t a : values) {
    for (const uint64_t b : values) pairs.push_back({a, b});
  }
  ExpectSameAsHost<IntegerArithmetic<int16_t>>(pairs);
  ExpectSameAsHost<IntegerArithmetic<uint16_t>>(pairs);
  ExpectSameAsHost<IntegerArithmetic<int32_t>>(pairs);
  ExpectSameAsHost<IntegerArithmetic<uint32_t>>(pairs);
  ExpectSameAsHost<IntegerArithmetic<int64_t>>(pairs);
  ExpectSameAsHost<IntegerArithmetic<uint64_t>>(pairs);
}

struct Widening {
  using Out = uint32_t;
  static constexpr int kCount = 2;

  __host__ __device__ static void Run(uint16_t bits, Out* out) {
    const float values[] = {__half2float(Bits<__half>(bits)),
                            __bfloat162float(Bits<__nv_bfloat16>(bits))};
    for (int i = 0; i < kCount; ++i) out[i] = std::isnan(values[i]) ? 1 : Bits<Out>(values[i]);
  }
};

TEST(ScalarSemanticsTest, EveryHalfWidens) {
  std::vector<uint16_t> all;
  for (int bits = 0; bits <= 0xffff; ++bits) all.push_back(bits);
  ExpectSameAsHost<Widening>(all);
}

struct Narrowing {
  using Out = uint32_t;
  static constexpr int kCount = 6;

  __host__ __device__ static void Run(float value, Out* out) {
    out[0] = Bits<uint16_t>(__float2half_rn(value));
    out[1] = Bits<uint16_t>(__float2half_rz(value));
    out[2] = Bits<uint16_t>(__float2bfloat16_rn(value));
    out[3] = Bits<uint16_t>(__float2bfloat16_rz(value));
    out[4] = Bits<Out>(__floats2half2_rn(value, 2));
    out[5] = Bits<Out>(__floats2bfloat162_rn(2, value));
  }
};

// Every sign and exponent, with ties and their neighbours in both formats.
TEST(ScalarSemanticsTest, FloatsNarrow) {
  std::vector<float> values;
  for (uint32_t top = 0; top < 1 << 12; ++top) {
    for (const uint32_t rest : {0x0, 0x1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001,
                                0x18000, 0xff000, 0xfffff}) {
      values.push_back(Bits<float>(top << 20 | rest));
    }
  }
  ExpectSameAsHost<Narrowing>(values);
}

// Each half of an input is a code, which becomes a number as a quantised weight's does.
struct PairFma {
  using Out = uint32_t;
  static constexpr int kCount = 2;

  template <typename Half, typename Two>
  __host__ __device__ static Out Fma(Out a, Out b, Out c) {
#ifdef __CUDA_ARCH__
    return Bits<Out>(__hfma2(Bits<Two>(a), Bits<Two>(b), Bits<Two>(c)));
#else
    const auto half = [=](int shift) -> Out {
      const auto wide = [shift](Out bits) -> float { return Bits<Half, uint16_t>(bits >> shift); };
      return Bits<uint16_t>(Half((wide(a) * wide(b)) + wide(c)));
    };
    return half(0) | half(16) << 16;
#endif
  }

  // The low halves are subnormal or nearly so.
  __host__ __device__ static void Run(Out code, Out* out) {
    out[0] = Fma<__half, __half2>(0x64000000 | code << 16 | code << 3, 0x3c005c00, 0xe4808000);
    out[1] =
        Fma<__nv_bfloat16, __nv_bfloat162>(0x43000000 | code << 16 | code, 0x3f807b80, 0xc3408000);
  }
};

TEST(ScalarSemanticsTest, PairsMultiplyAndAdd) {
  std::vector<uint32_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  ExpectSameAsHost<PairFma>(codes);
}

struct ToIntegers {
  using Out = int64_t;
  static constexpr int kCount = 5;

  __device__ static void Run(float value, Out* out) {
    out[0] = __float2int_rn(value);
    out[1] = __float2int_rz(value);
    out[2] = __float2int_rd(value);
    out[3] = __float2uint_ru(value);
    out[4] = __float2ll_rz(value);
  }
};

TEST(ScalarSemanticsTest, FloatsRoundAndSaturateToIntegers) {
  const std::vector<int64_t> expected = {
      2,         2,         2,         3,          2,           // 2.5
      -4,        -3,        -4,        0,          -3,          // -3.5
      INT32_MAX, INT32_MAX, INT32_MAX, UINT32_MAX, 1ll << 40,   // 2^40
      INT32_MIN, INT32_MIN, INT32_MIN, 0,          INT64_MIN,   // -infinity
      0,         0,         0,         0,          INT64_MIN};  // NaN
  EXPECT_EQ(OnDevice<ToIntegers>(std::vector{2.5f, -3.5f, 0x1p40f, -kInfinity, NAN}), expected);
}

struct Rounding {
  using Out = float;
  static constexpr int kCount = 9;

  // `x` is 1 + 2^-23, whose square is 1 + 2^-22 + 2^-46.
  __device__ static void Run(float x, Out* out) {
    out[0] = __fmul_rn(x, x);
    out[1] = __fmul_ru(x, x);
    out[2] = __fmul_rz(x, -x);
    out[3] = __fmaf_rd(x, -x, 0);
    out[4] = __fmaf_rn(x, x, -out[0]);
    out[5] = __saturatef(x);
    out[6] = __saturatef(sqrtf(-x));
    out[7] = fmaxf(sqrtf(-x), -x);
    asm("mul.ftz.f32 %0, %1, 0f00400000;" : "=f"(out[8]) : "f"(x * 4));
  }
};

TEST(ScalarSemanticsTest, RoundingModesSaturationAndFlushing) {
  EXPECT_EQ(OnDevice<Rounding>(std::vector{0x1.000002p0f}),
            (std::vector{0x1.000004p0f, 0x1.000006p0f, -0x1.000004p0f, -0x1.000006p0f, 0x1p-46f,
                         1.0f, 0.0f, -0x1.000002p0f, 0.0f}));
}

struct Functions {
  using Out = double;
  static constexpr int kCount = 9;

  __device__ static void Run(float x, Out* out) {
    out[0] = expf(-x);
    out[1] = logf(x);
    out[2] = rsqrtf(x);
    out[3] = tanhf(x);
    out[4] = sinf(x * 0x1p20f);  // Reduced with a table in global memory, and local memory.
    out[5] = __fdividef(3, x);
    out[6] = exp(static_cast<double>(x));
    sincospi(x, &out[7], &out[8]);
  }
};

TEST(ScalarSemanticsTest, LibraryFunctionsAreWithinTheirBounds) {
  std::vector<float> values = {1e-3f};
  while (values.back() < 79) values.push_back(values.back() * 1.01f);
  const std::vector<double> results = OnDevice<Functions>(values);
  for (size_t i = 0; i < values.size(); ++i) {
    const long double x = values[i];
    const long double angle = std::fmod(x, 2.0L) * M_PIl;
    const long double expected[] = {std::exp(-x), std::log(x),           1 / std::sqrt(x),
                                    std::tanh(x), std::sin(x * 0x1p20L), 3 / x,
                                    std::exp(x),  std::sin(angle),       std::cos(angle)};
    for (int j = 0; j < Functions::kCount; ++j) {
      const double bound =
          std::abs(expected[j]) * (j < 6 ? 0x1p-21 : 0x1p-50) + (j < 7 ? 0 : 1e-18);
      ASSERT_NEAR(results[i * Functions::kCount + j], expected[j], bound) << j << " of " << x;
    }
  }
}

struct Padded {
  int8_t small;
  int* const* table;
  int16_t picks[3];
};

__constant__ const int kPrimes[] = {2, 3, 5, 7};

// The compiler cannot tell which state space `target` is in.
__global__ void FollowPointers(bool use_shared, Padded arguments) {
  __shared__ int slots[3];
  int* global = arguments.table[threadIdx.x];
  int* volatile target = use_shared ? &slots[threadIdx.x] : global;
  *target = arguments.small * kPrimes[arguments.picks[threadIdx.x]];
  atomicMin(target, -20);
  *global = *target;
}

TEST(ScalarSemanticsTest, PaddedParametersAndGenericPointers) {
  for (const bool use_shared : {false, true}) {
    const DeviceArray<int> out(3);
    const DeviceArray table(std::vector{out.get() + 2, out.get(), out.get() + 1});
    FollowPointers<<<1, 3>>>(use_shared, {-5, table.get(), {3, 0, 2}});
    EXPECT_EQ(out.Read(), (std::vector{-20, -25, -35}));
  }
}

}  // namespace
}  // namespace cistern::gpusim

// The ops that depend on a row's position in its sequence.
#include <numbers>

#include "kernels/cuda/device/kv_codes.cuh"
#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/device/threads.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

constexpr int kMaxRopeThreads = 512;
constexpr int kCodingWarps = 4;

__global__ void StoreRowTokens(const RowPlace* places, std::span<const TokenId> tokens,
                               TokenId* pool_tokens) {
  const int row = (BlockX() * NumThreads()) + Thread();
  if (row >= std::ssize(tokens) || places[row].block_table == nullptr) return;
  pool_tokens[SlotOf(places[row].block_table, places[row].position)] = tokens[row];
}

template <typename T>
__global__ void AddPositionRows(const RowPlace* places, Tensor table, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  float* place = RowOf<float>(out, BlockX()) + col;
  Store(Map(Plus(), Load(place), Load(RowOf<T>(table, places[BlockX()].position) + col)), place);
}

// With the angle in units of pi, even a large angle is reduced exactly, with no table and no
// branch.
__global__ void ComputeAngles(const RowPlace* places, const float* frequencies, float magnitude,
                              Tensor out) {
  const int half = out.cols / 2;
  if (Thread() >= half) return;
  const float angle = static_cast<float>(places[BlockX()].position) * frequencies[Thread()];
  double sine = 0;
  double cosine = 0;
  sincospi(angle * std::numbers::inv_pi, &sine, &cosine);
  float* row = RowOf<float>(out, BlockX());
  row[Thread()] = static_cast<float>(cosine) * magnitude;
  row[half + Thread()] = static_cast<float>(sine) * magnitude;
}

// Elements [i, i + kVectorSize) of each half of a head, or of its rotated part or its unrotated
// part.
struct Halves {
  Vector low;
  Vector high;
};

template <typename T>
__device__ Halves LoadHalves(const T* from, int half) {
  return {Load(from), Load(from + half)};
}

template <typename T>
__device__ void StoreHalves(const Halves& halves, T* to, int half) {
  Store(halves.low, to);
  Store(halves.high, to + half);
}

__device__ Halves Rotate(const Halves& head, const Halves& angles) {
  const auto first = [](float a, float b, float cos, float sin) { return fmaf(-b, sin, a * cos); };
  const auto second = [](float a, float b, float cos, float sin) { return fmaf(a, sin, b * cos); };
  return {Map(first, head.low, head.high, angles.low, angles.high),
          Map(second, head.low, head.high, angles.low, angles.high)};
}

// Attention multiplies the values of later positions by zero, which would not clear a NaN. But it
// does drop their scores, so the fault is kept in the key, where it spoils just the rows it should.
__device__ void MoveFaultsToKey(Vector& key, Vector& value) {
  key = Map([](float k, float v) { return isfinite(v) ? k : kNaN; }, key, value);
  value = Map([](float v) { return isfinite(v) ? v : 0; }, value);
}

// A task is a pair of vectors of one query head, or of one KV head's key and value.
template <typename T>
__global__ __launch_bounds__(kMaxRopeThreads) void RotateAndWriteRows(const RowPlace* places,
                                                                      Tensor angles, Tensor qkv,
                                                                      KvLayer kv) {
  const auto [block_table, position] = places[BlockX()];
  T* first_key = block_table == nullptr ? nullptr : KeyOf<T>(kv, block_table, position, 0);
  AwaitEarlierKernels();
  if (block_table == nullptr) return;
  const int tasks_per_head = kv.head_size / (2 * kVectorSize);
  const int num_rotated_heads = (qkv.cols / kv.head_size) - kv.num_kv_heads;
  const int turning_half = angles.cols / 2;

  for (int task = Thread(); task < num_rotated_heads * tasks_per_head; task += NumThreads()) {
    const int head = task / tasks_per_head;
    const int pair = task % tasks_per_head * kVectorSize;
    const bool turns = pair < turning_half;
    const int i = turns ? pair : turning_half + pair;
    const int half = turns ? turning_half : (kv.head_size / 2) - turning_half;
    T* source = RowOf<T>(qkv, BlockX()) + (head * kv.head_size) + i;
    Halves rotated = LoadHalves(source, half);
    if (turns) rotated = Rotate(rotated, LoadHalves(RowOf<float>(angles, BlockX()) + i, half));

    const int kv_head = head - (num_rotated_heads - kv.num_kv_heads);
    if (kv_head < 0) {
      if (turns) StoreHalves(rotated, source, half);
      continue;
    }
    Halves value = LoadHalves(source + (kv.num_kv_heads * kv.head_size), half);
    MoveFaultsToKey(rotated.low, value.low);
    MoveFaultsToKey(rotated.high, value.high);
    T* key = first_key + (kv_head * NumbersPerHead(kv)) + i;
    StoreHalves(rotated, key, half);
    StoreHalves(value, ValueBeside(key, kv.head_size), half);
  }
}

// The vector at `col` of a head, after RoPE.
template <typename T>
__device__ Vector LoadRotated(const T* head, int col, const float* angles, int turning_half) {
  if (col >= 2 * turning_half) return Load(head + col);
  const int i = col < turning_half ? col : col - turning_half;
  const Halves rotated =
      Rotate(LoadHalves(head + i, turning_half), LoadHalves(angles + i, turning_half));
  return Map([=](float low, float high) { return i == col ? low : high; }, rotated.low,
             rotated.high);
}

// Neighbouring lanes have neighbouring vectors, and each run of `size` elements is multiplied.
__device__ Vector TimesHadamard(Vector x, int size) {
#pragma unroll
  for (int distance = 1; distance < kVectorSize; distance *= 2) {
    const Vector old = x;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      x[i] = old[i ^ distance] + ((i & distance) == 0 ? old[i] : -old[i]);
    }
  }
  for (int distance = 1; distance < size / kVectorSize; distance *= 2) {
    const float sign = (Lane() & distance) == 0 ? 1 : -1;
    x = Map([=](float own) { return fmaf(own, sign, __shfl_xor_sync(kAllLanes, own, distance)); },
            x);
  }
  return Map([factor = 1 / sqrtf(static_cast<float>(size))](float sum) { return sum * factor; }, x);
}

// For the head whose vectors the warp has. It is NotFinite() if any of their elements is not.
__device__ CodeScale ScaleOfHead(KvFormat format, const Vector& x) {
  float most = -kInfinity;
  float minus_least = -kInfinity;
#pragma unroll
  for (const float element : x) {
    most = fmaxf(most, isfinite(element) ? element : kInfinity);
    minus_least = fmaxf(minus_least, -element);
  }
  most = WarpReduce(most, Larger());
  const float least = -WarpReduce(minus_least, Larger());
  return most == kInfinity ? CodeScale::NotFinite() : CodeScale::For(format, least, most);
}

// RoPE and the write to an 8-bit pool. A warp takes one query head, or one KV head's key and value,
// and a lane one vector of it. The lanes past the end of the head repeat the first ones, and store
// nothing.
template <typename T>
__global__ __launch_bounds__(kCodingWarps* kWarpSize) void RotateAndEncodeRows(
    const RowPlace* places, Tensor angles, Tensor qkv, KvLayer kv) {
  const RowPlace place = places[BlockX()];
  AwaitEarlierKernels();
  const int size = kv.head_size;
  const int head = (BlockY() * kCodingWarps) + Warp();
  const int kv_head = head - ((qkv.cols / size) - (2 * kv.num_kv_heads));
  if (place.block_table == nullptr || kv_head >= kv.num_kv_heads) return;
  const int col = Lane() * kVectorSize % size;
  const bool stores = Lane() * kVectorSize < size;
  T* source = RowOf<T>(qkv, BlockX()) + (head * size);
  Vector rotated =
      TimesHadamard(LoadRotated(source, col, RowOf<float>(angles, BlockX()), angles.cols / 2),
                    HadamardSize(size));
  if (kv_head < 0) {
    if (stores) Store(rotated, source + col);
    return;
  }
  Vector value = Load(source + (kv.num_kv_heads * size) + col);
  MoveFaultsToKey(rotated, value);
  // A code may stand for a little more than its element, and must still fit T.
  constexpr float kLimit = kIsF16<T> ? 65000 : 3.3e38F;
  value = Map([](float v) { return fminf(fmaxf(v, -kLimit), kLimit); }, value);

  std::byte* part = CodedPartOf(kv, place.block_table, place.position, kv_head);
  const auto write_row = [&](const Vector& x, int row) {
    const CodeScale scale = ScaleOfHead(kv.format, x);
    if (stores)
      *reinterpret_cast<uint2*>(part + (row * size) + col) = EncodeVector(kv.format, x, scale);
    if (Lane() == 0) ScalesOf(part, size)[row] = scale;
  };
  write_row(rotated, place.position % kBlockSize);
  write_row(value, kBlockSize + (place.position % kBlockSize));
}

}  // namespace

void StoreTokens(cudaStream_t stream, const RowPlace* places, std::span<const TokenId> tokens,
                 TokenId* pool_tokens) {
  const int rows = static_cast<int>(tokens.size());
  const int threads = ThreadsFor(rows);
  StoreRowTokens<<<CeilDiv(rows, threads), threads, 0, stream>>>(places, tokens, pool_tokens);
}

void AddPositions(cudaStream_t stream, const RowPlace* places, const Matrix& table, Tensor out) {
  const Tensor rows = AsTensor(table);
  With16BitType(rows.dtype, [&]<typename T>(T) {
    AddPositionRows<T><<<SlicesOf(out), SliceThreads(out), 0, stream>>>(places, rows, out);
  });
}

void RotaryAngles(cudaStream_t stream, const RowPlace* places, const float* frequencies,
                  float magnitude, Tensor out) {
  const int threads = ThreadsFor(out.cols / 2);
  ComputeAngles<<<out.rows, threads, 0, stream>>>(places, frequencies, magnitude, out);
}

void RopeAndWriteKv(cudaStream_t stream, const RowPlace* places, Tensor angles, Tensor qkv,
                    const KvLayer& kv) {
  const int rotated_cols = qkv.cols - (kv.num_kv_heads * kv.head_size);
  With16BitType(qkv.dtype, [&]<typename T>(T) {
    if (HasCodes(kv.format)) {
      const dim3 grid(qkv.rows, CeilDiv(rotated_cols / kv.head_size, kCodingWarps));
      LaunchEarly(stream, {grid, kCodingWarps * kWarpSize}, RotateAndEncodeRows<T>, places, angles,
                  qkv, kv);
    } else {
      const int threads = std::min(kMaxRopeThreads, ThreadsFor(rotated_cols / (2 * kVectorSize)));
      LaunchEarly(stream, {qkv.rows, threads}, RotateAndWriteRows<T>, places, angles, qkv, kv);
    }
  });
}

}  // namespace cistern::cuda

// The ops in which a row depends on nothing but that row. BlockX() is the row.
#include <numbers>

#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

struct Times {
  __device__ float operator()(float a, float b) const { return a * b; }
};

// The table holds the tokens that are `own`. Any other is zeros.
template <typename T>
__global__ void EmbedRows(Tensor table, TokenRange own, const TokenId* tokens, float scale,
                          Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  const TokenId token = tokens[BlockX()];
  const Vector row =
      own.Contains(token) ? Load(RowOf<T>(table, token - own.first) + col) : Vector{};
  Store(Map([scale](float value) { return value * scale; }, row),
        RowOf<float>(out, BlockX()) + col);
}

// The tensors' columns are counted in 16-bit numbers, whatever their type.
__global__ void CopyRows(Tensor x, const int* rows, Tensor out) {
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  *reinterpret_cast<uint4*>(RowOf<uint16_t>(out, BlockX()) + col) =
      *reinterpret_cast<const uint4*>(RowOf<uint16_t>(x, rows[BlockX()]) + col);
}

template <typename T>
__global__ void AddBiasToRows(const float* bias, Columns out) {
  if (ColumnInSlice() >= out.count) return;
  const int col = out.first + ColumnInSlice();
  T* place = RowOf<T>(out.whole, BlockX()) + col;
  Store(Map(Plus(), Load(place), Load(bias + col)), place);
}

__global__ void ScaleRowColumns(const float* factors, Tensor logits) {
  const int col = ColumnInSlice();
  if (col >= logits.cols) return;
  float* place = RowOf<float>(logits, BlockX()) + col;
  Store(Map(Times(), Load(place), Load(factors + col)), place);
}

__device__ Vector Activated(Activation activation, const Vector& x) {
  const auto times_sigmoid = [](float v, float of) { return __fdividef(v, 1 + __expf(-of)); };
  if (activation == Activation::kSilu) return Map(times_sigmoid, x, x);
  if (activation == Activation::kGeluTanh) {
    return Map([=](float v) { return times_sigmoid(v, v * fmaf(v * v, kGeluCubic, kGeluLinear)); },
               x);
  }
  return Map([](float v) { return v / 2 * erfcf(v * (-std::numbers::sqrt2_v<float> / 2)); }, x);
}

template <typename T>
__global__ void ActivateRows(Activation activation, Tensor x, Tensor out) {
  AwaitEarlierKernelsBeforeProduct();
  const int col = ColumnInSlice();
  if (col >= out.cols) return;
  const T* inputs = RowOf<T>(x, BlockX()) + col;
  Vector factors;
  factors.fill(1);
  if (x.cols != out.cols) factors = Load(inputs + out.cols);
  Store(Map(Times(), Activated(activation, Load(inputs)), factors), RowOf<T>(out, BlockX()) + col);
}

}  // namespace

void Embed(cudaStream_t stream, const Matrix& table, TokenRange own, const TokenId* tokens,
           float scale, Tensor out) {
  const Tensor rows = AsTensor(table);
  With16BitType(rows.dtype, [&]<typename T>(T) {
    EmbedRows<T><<<SlicesOf(out), SliceThreads(out), 0, stream>>>(rows, own, tokens, scale, out);
  });
}

void GatherRows(cudaStream_t stream, Tensor x, const int* rows, Tensor out) {
  x.cols = out.cols = out.cols * BytesOf(out.dtype) / 2;
  CopyRows<<<SlicesOf(out), SliceThreads(out), 0, stream>>>(x, rows, out);
}

void AddBias(cudaStream_t stream, const float* bias, Columns out) {
  With16BitType(out.whole.dtype, [&]<typename T>(T) {
    AddBiasToRows<T><<<SlicesOf(out.shape()), SliceThreads(out.shape()), 0, stream>>>(bias, out);
  });
}

void ScaleColumns(cudaStream_t stream, const float* factors, Tensor logits) {
  ScaleRowColumns<<<SlicesOf(logits), SliceThreads(logits), 0, stream>>>(factors, logits);
}

void Activate(cudaStream_t stream, Activation activation, Tensor x, Tensor out) {
  With16BitType(out.dtype, [&]<typename T>(T) {
    LaunchEarly(stream, {SlicesOf(out), SliceThreads(out)}, ActivateRows<T>, activation, x, out);
  });
}

}  // namespace cistern::cuda

// Random quantised matrices, and their values worked out without any back end's code.
#pragma once

#include <cstddef>
#include <random>
#include <string>
#include <vector>

#include "common/quant_format.h"
#include "tests/kernels/host_tensor.h"

namespace cistern {

struct NamedFormat {
  std::string name;
  QuantFormat format;
};

// Every code type, type of scale and kind of offset, in the combinations that files have and more.
std::vector<NamedFormat> TestQuantFormats();

struct HostQuantMatrix {
  // Its codes and steps cover their whole ranges, and its values are of the order of one.
  HostQuantMatrix(int rows, int cols, const QuantFormat& quant, std::mt19937& random);

  QuantFormat format;
  std::vector<std::byte> unpacked;  // QuantRows.
  HostTensor values;                // In f32.
};

}  // namespace cistern

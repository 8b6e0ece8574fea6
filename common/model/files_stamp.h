#pragma once

#include <cstdint>
#include <filesystem>

namespace cistern {

inline constexpr uint64_t kNoStamp = 0;

// A hash of the inode, size and times of any config.json and of each file of the weights. Two
// stamps are equal only if they are of the very same files, on any host, and nothing wrote to those
// in between. It is kNoStamp if the files cannot be listed.
uint64_t StampOfFiles(const std::filesystem::path& model_dir);

constexpr bool AreSameFiles(uint64_t stamp, uint64_t other) {
  return stamp == other && stamp != kNoStamp;
}

}  // namespace cistern

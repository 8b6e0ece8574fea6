#include "common/model/formats/zip_archive.h"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

#include "common/byte_reader.h"
#include "common/model/formats/stored_tensor.h"
#include "common/units.h"

namespace cistern {
namespace {

// Each record's signature, and its size without the parts that vary.
constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr int64_t kLocalHeaderBytes = 30;
constexpr int64_t kEndBytes = 22;
constexpr int64_t kZip64EndBytes = 56;
constexpr int64_t kZip64LocatorBytes = 20;

constexpr int64_t kMaxCommentBytes = 0xFFFF;
constexpr int64_t kMaxDirectoryBytes = 2 * kMiB;  // About 17,000 entries.

struct Span {
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

bool IsInside(const InputFile& file, Span span) {
  const auto file_bytes = static_cast<uint64_t>(file.size_bytes());
  return span.offset_bytes <= file_bytes && span.size_bytes <= file_bytes - span.offset_bytes;
}

absl::Status Damaged(std::string_view part) {
  return Invalid("{} is damaged; download the file again", part);
}

absl::StatusOr<std::string> ReadSpan(const InputFile& file, Span span, std::string_view part) {
  if (!IsInside(file, span)) return Damaged(part);
  std::string bytes(span.size_bytes, '\0');
  RETURN_IF_ERROR(file.Read(span.offset_bytes, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

absl::StatusOr<Span> FollowZip64Locator(const InputFile& file, ByteReader locator) {
  constexpr std::string_view kPart = "the zip64 end record";
  locator.Skip(8);  // The signature and a disk's number.
  const auto bytes = ReadSpan(file, {locator.Take<uint64_t>(), kZip64EndBytes}, kPart);
  RETURN_IF_ERROR(bytes.status());
  ByteReader end(*bytes);
  if (end.Bytes(4) != kZip64End) return Damaged(kPart);
  end.Skip(36);  // Versions, disks and counts of entries.
  const auto size_bytes = end.Take<uint64_t>();
  return Span{end.Take<uint64_t>(), size_bytes};
}

// The records that say where the directory is come last, but for a comment.
absl::StatusOr<Span> FindDirectory(const InputFile& file) {
  const uint64_t tail_bytes =
      std::min(file.size_bytes(), kZip64LocatorBytes + kEndBytes + kMaxCommentBytes);
  ASSIGN_OR_RETURN(const std::string bytes,
                   ReadSpan(file, {file.size_bytes() - tail_bytes, tail_bytes}, "the end"));
  const std::string_view tail = bytes;
  const size_t position = tail.rfind(kEnd);
  if (position == std::string_view::npos || tail.size() - position < kEndBytes) {
    return Invalid("cut short at {} bytes, before its zip directory; download it again",
                   file.size_bytes());
  }
  if (position >= kZip64LocatorBytes) {
    const std::string_view locator = tail.substr(position - kZip64LocatorBytes);
    if (locator.starts_with(kZip64Locator)) return FollowZip64Locator(file, ByteReader(locator));
  }
  ByteReader end(tail.substr(position));
  end.Skip(12);  // The signature, disks and counts of entries.
  const auto size_bytes = end.Take<uint32_t>();
  return Span{end.Take<uint32_t>(), size_bytes};
}

// An entry's extra fields hold, in order, those of its numbers that overflowed 32 bits.
ByteReader Zip64Numbers(std::string_view extra_fields) {
  constexpr uint16_t kZip64Tag = 1;
  for (ByteReader fields(extra_fields); !fields.rest().empty();) {
    const auto tag = fields.Take<uint16_t>();
    const std::string_view field = fields.Bytes(fields.Take<uint16_t>());
    if (tag == kZip64Tag) return ByteReader(field);
  }
  return ByteReader("");
}

uint64_t Widen(uint32_t number, ByteReader& zip64_numbers) {
  return number == std::numeric_limits<uint32_t>::max() ? zip64_numbers.Take<uint64_t>() : number;
}

}  // namespace

absl::StatusOr<ZipArchive> ZipArchive::Open(const InputFile& file) {
  ASSIGN_OR_RETURN(const Span span, FindDirectory(file));
  if (IsInside(file, span) && span.size_bytes > kMaxDirectoryBytes) {
    return Invalid("its zip directory of {} bytes is over the limit of {}", span.size_bytes,
                   kMaxDirectoryBytes);
  }
  ASSIGN_OR_RETURN(const std::string directory, ReadSpan(file, span, "the zip directory"));
  ZipArchive archive(file);
  RETURN_IF_ERROR(archive.ReadDirectory(directory));
  return archive;
}

absl::Status ZipArchive::ReadDirectory(std::string_view directory) {
  for (ByteReader reader(directory); !reader.rest().empty();) {
    const std::string_view signature = reader.Bytes(4);
    reader.Skip(4);  // Versions.
    const bool is_encrypted = (reader.Take<uint16_t>() & 1) != 0;
    const bool is_compressed = reader.Take<uint16_t>() != 0;
    reader.Skip(8);  // The time and the checksum.
    const auto stored_bytes = reader.Take<uint32_t>();
    const auto inflated_bytes = reader.Take<uint32_t>();
    const auto name_bytes = reader.Take<uint16_t>();
    const auto extra_bytes = reader.Take<uint16_t>();
    const auto comment_bytes = reader.Take<uint16_t>();
    reader.Skip(8);  // A disk's number and the attributes.
    const auto header_offset = reader.Take<uint32_t>();
    const std::string_view name = reader.Bytes(name_bytes);
    ByteReader zip64 = Zip64Numbers(reader.Bytes(extra_bytes));
    reader.Skip(comment_bytes);

    Widen(inflated_bytes, zip64);
    const Entry entry{.is_stored = !is_encrypted && !is_compressed,
                      .size_bytes = Widen(stored_bytes, zip64),
                      .header_offset = Widen(header_offset, zip64)};
    if (signature != kDirectoryEntry || reader.overran() || zip64.overran()) {
      return Damaged("the zip directory");
    }
    if (entries_.empty()) folder_ = name.substr(0, name.find('/') + 1);
    entries_.emplace(name, entry);
  }
  return absl::OkStatus();
}

absl::StatusOr<ZipArchive::Extent> ZipArchive::Find(const std::string& name) const {
  const std::string part = "zip entry " + Printable(name);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return absl::NotFoundError(part + " is missing");
  const Entry& entry = found->second;
  if (!entry.is_stored) {
    return Invalid("{} is compressed or encrypted; save the weights again with torch.save", part);
  }

  // The entry's own header is padded, to align the data, so only it says where they begin.
  ASSIGN_OR_RETURN(const std::string bytes,
                   ReadSpan(*file_, {entry.header_offset, kLocalHeaderBytes}, part));
  ByteReader header(bytes);
  header.Skip(kLocalHeaderBytes - 4);
  Span data{entry.header_offset + kLocalHeaderBytes, entry.size_bytes};
  data.offset_bytes += header.Take<uint16_t>();  // The name.
  data.offset_bytes += header.Take<uint16_t>();  // The extra fields.
  if (!bytes.starts_with(kLocalHeader) || !IsInside(*file_, data)) return Damaged(part);
  return Extent{static_cast<int64_t>(data.offset_bytes), static_cast<int64_t>(data.size_bytes)};
}

absl::StatusOr<std::string> ZipArchive::Read(const std::string& name, int64_t max_bytes) const {
  ASSIGN_OR_RETURN(const Extent extent, Find(name));
  if (extent.size_bytes > max_bytes) {
    return Invalid("zip entry {} of {} bytes is over the limit of {}", Printable(name),
                   extent.size_bytes, max_bytes);
  }
  std::string bytes(extent.size_bytes, '\0');
  RETURN_IF_ERROR(file_->Read(extent.offset_bytes, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

}  // namespace cistern

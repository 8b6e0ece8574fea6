#include "scheduler/text/tokenizer/files/sentencepiece_file.h"

#include <absl/functional/function_ref.h>

#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>

#include "common/byte_reader.h"
#include "common/units.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {
namespace {

using Type = SentencePieceFile::Type;

constexpr size_t kMaxFileBytes = 256 * kMiB;

constexpr size_t kMaxPieceBytes = SentencePieceFile::kMaxPieceBytes;

// Field numbers, from sentencepiece_model.proto.
namespace model_proto {
constexpr int kPieces = 1, kTrainerSpec = 2, kNormalizerSpec = 3, kDenormalizerSpec = 5;
}
namespace piece_proto {
constexpr int kPiece = 1, kScore = 2, kType = 3;
}
namespace trainer_spec {
constexpr int kModelType = 3, kTreatWhitespaceAsSuffix = 24, kByteFallback = 35;
constexpr uint64_t kBpe = 2;
}  // namespace trainer_spec
namespace normalizer_spec {
constexpr int kPrecompiledCharsmap = 2, kAddDummyPrefix = 3, kRemoveExtraWhitespaces = 4,
              kEscapeWhitespaces = 5;
}

struct Field {
  uint64_t number = 0;
  uint64_t value = 0;      // An integer, or the bits of a float.
  std::string_view bytes;  // A string, or a nested message.
};

absl::Status Malformed() { return Invalid("cut short, or not a SentencePiece model"); }

uint64_t TakeVarint(ByteReader& reader) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const uint64_t byte = reader.Take<uint8_t>();
    value |= (byte & 0x7F) << shift;
    if (byte < 0x80) break;
  }
  return value;
}

absl::Status ForEachField(std::string_view message,
                          absl::FunctionRef<absl::Status(const Field&)> visit) {
  for (ByteReader reader(message); !reader.rest().empty();) {
    const uint64_t tag = TakeVarint(reader);
    Field field{.number = tag >> 3};
    // clang-format off
    switch (tag & 7) {
      case 0:  field.value = TakeVarint(reader); break;
      case 1:  field.value = reader.Take<uint64_t>(); break;
      case 2:  field.bytes = reader.Bytes(TakeVarint(reader)); break;
      case 5:  field.value = reader.Take<uint32_t>(); break;
      default: return Malformed();
    }
    // clang-format on
    if (reader.overran() || field.number == 0) return Malformed();
    RETURN_IF_ERROR(visit(field));
  }
  return absl::OkStatus();
}

// The fields of a TrainerSpec or a NormalizerSpec, by number. As in protobuf, a message that
// appears twice is merged.
class Spec {
 public:
  absl::Status Merge(std::string_view message) {
    is_present_ = true;
    return ForEachField(message, [this](const Field& field) {
      if (field.number < values_.size()) values_[field.number] = field.value + field.bytes.size();
      return absl::OkStatus();
    });
  }

  bool is_present() const { return is_present_; }

  // An integer's value, or a string's size.
  uint64_t Get(int number, uint64_t if_missing) const {
    return values_[number].value_or(if_missing);
  }
  bool IsSet(int number, bool if_missing) const { return Get(number, if_missing ? 1 : 0) != 0; }

 private:
  bool is_present_ = false;
  std::array<std::optional<uint64_t>, 64> values_;
};

absl::Status ReadPiece(std::string_view message, std::vector<SentencePieceFile::Piece>& pieces) {
  const size_t id = pieces.size();
  if (id == kMaxVocabSize) return Invalid("has more than {} pieces", kMaxVocabSize);
  SentencePieceFile::Piece& piece = pieces.emplace_back();
  uint64_t type = 1;
  RETURN_IF_ERROR(ForEachField(message, [&](const Field& field) {
    if (field.number == piece_proto::kPiece) piece.text = field.bytes;
    if (field.number == piece_proto::kType) type = field.value;
    if (field.number == piece_proto::kScore) {
      piece.score = std::bit_cast<float>(static_cast<uint32_t>(field.value));
    }
    return absl::OkStatus();
  }));
  if (piece.text.empty() || piece.text.size() > kMaxPieceBytes || !IsValidUtf8(piece.text) ||
      std::isnan(piece.score)) {
    return Invalid("piece {} needs a score, and up to {} bytes of UTF-8", id, kMaxPieceBytes);
  }
  if (type == 5) return Invalid("piece {} has type UNUSED, which is not supported", id);
  if (type < 1 || type > 6) return Malformed();
  piece.type = static_cast<Type>(type);
  return absl::OkStatus();
}

absl::Status RefuseOtherModels(const Spec& trainer, const Spec& normalizer,
                               const Spec& denormalizer) {
  const std::pair<bool, std::string_view> settings[] = {
      {trainer.Get(trainer_spec::kModelType, 0) != trainer_spec::kBpe,
       "a model_type other than BPE"},
      {trainer.IsSet(trainer_spec::kTreatWhitespaceAsSuffix, false), "treat_whitespace_as_suffix"},
      {normalizer.IsSet(normalizer_spec::kPrecompiledCharsmap, false),
       "a normalization rule other than identity"},
      {normalizer.IsSet(normalizer_spec::kRemoveExtraWhitespaces, true),
       "remove_extra_whitespaces"},
      {!normalizer.IsSet(normalizer_spec::kEscapeWhitespaces, true), "escape_whitespaces = false"},
      {denormalizer.IsSet(normalizer_spec::kPrecompiledCharsmap, false), "a denormalization rule"},
  };
  for (const auto& [is_used, name] : settings) {
    if (is_used) return Invalid("{} is not supported", name);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SentencePieceFile> SentencePieceFile::Parse(std::string_view bytes) {
  if (bytes.starts_with("version ")) return Invalid("a Git LFS pointer; run `git lfs pull`");
  if (bytes.size() > kMaxFileBytes) return Invalid("may have at most {} bytes", kMaxFileBytes);
  SentencePieceFile file;
  Spec trainer;
  Spec normalizer;
  Spec denormalizer;
  RETURN_IF_ERROR(ForEachField(bytes, [&](const Field& field) {
    if (field.number == model_proto::kPieces) return ReadPiece(field.bytes, file.pieces);
    if (field.number == model_proto::kTrainerSpec) return trainer.Merge(field.bytes);
    if (field.number == model_proto::kNormalizerSpec) return normalizer.Merge(field.bytes);
    if (field.number == model_proto::kDenormalizerSpec) return denormalizer.Merge(field.bytes);
    return absl::OkStatus();
  }));
  // The two specs follow the pieces, so a file that is truncated between two fields lacks them.
  if (file.pieces.empty() || !trainer.is_present() || !normalizer.is_present()) return Malformed();
  RETURN_IF_ERROR(RefuseOtherModels(trainer, normalizer, denormalizer));
  file.byte_fallback = trainer.IsSet(trainer_spec::kByteFallback, false);
  file.add_dummy_prefix = normalizer.IsSet(normalizer_spec::kAddDummyPrefix, true);
  return file;
}

}  // namespace cistern::tokenizer

// Moves, comparisons and selection.

#include <vector>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/ptx/decoder.h"
#include "tests/gpusim/ptx/lanewise.h"
#include "tests/gpusim/ptx/steps.h"

namespace cistern::gpusim {
namespace {

// Two values stand in exactly one of these relations, and a comparison accepts a set of them.
constexpr uint32_t kLess = 1;
constexpr uint32_t kEqual = 2;
constexpr uint32_t kGreater = 4;
constexpr uint32_t kUnordered = 8;

template <typename T>
constexpr Handler kCompare = Lanewise([](T a, T b, uint32_t accepted) {
  const uint32_t relation = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
  return (relation & accepted) != 0 ? 1u : 0u;
});

uint32_t TakeRelations(Statement& statement) {
  // A name's index is the bit mask of the relations that it accepts.
  const int relations = statement.TakeOneOf({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan",
                                             "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (relations > 0) return relations;
  const int of_unsigned = statement.TakeOneOf({"", "lo", "", "ls", "hi", "", "hs"});
  if (of_unsigned < 0) Unsupported("this comparison");
  return of_unsigned;
}

Handler Comparison(Type type) {
  if (type == kF32) return kCompare<float>;
  if (type == kF64) return kCompare<double>;
  if (type.is_float()) Unsupported("this type");
  if (type.is_wide()) return type.is_signed() ? kCompare<int64_t> : kCompare<uint64_t>;
  return type.is_signed() ? kCompare<int32_t> : kCompare<uint32_t>;
}

void DecodeSetPredicate(Decoder& decoder, Statement& statement) {
  const Type type = statement.TakeType();
  const bool flush = type == kF32 && statement.Take("ftz");
  const auto source = [&](int index) {
    const Reg value = decoder.Source(statement.operand(index));
    return flush ? Flushed(decoder, value) : Extract(decoder, value, type);
  };
  decoder.Emit(Comparison(type), decoder.Result(statement.operand(0)),
               {source(1), source(2), decoder.Constant(TakeRelations(statement))});
}

void DecodeSelect(Decoder& decoder, Statement& statement) {
  constexpr Handler kSelect =
      Lanewise([](uint32_t a, uint32_t b, uint32_t p) { return p ? a : b; });
  const Reg result = decoder.Result(statement.operand(0));
  const Reg a = decoder.Source(statement.operand(1));
  const Reg b = decoder.Source(statement.operand(2));
  const Reg predicate = decoder.Source(statement.operand(3));
  decoder.Emit(kSelect, result, {a, b, predicate});
  if (statement.TakeType().is_wide()) decoder.Emit(kSelect, result + 1, {a + 1, b + 1, predicate});
}

// mov also packs a vector into a register, and unpacks one, with the first element lowest.
void DecodeMove(Decoder& decoder, Statement& statement) {
  const Type type = statement.TakeType();
  const Operand& to = statement.operand(0);
  const Operand& from = statement.operand(1);
  if (to.size() > 1) {
    const Type part{Type::kBits, type.bits / static_cast<int>(to.size())};
    const Reg whole = decoder.Source(from);
    for (size_t i = 0; i < to.size(); ++i) {
      const int bit = i * part.bits;
      EmitMove(decoder, decoder.Result(to[i]), Extract(decoder, whole + bit / 32, part, bit % 32),
               /*wide=*/false);
    }
  } else if (from.size() > 1) {
    std::vector<Reg> parts;
    for (const Term& term : from) parts.push_back(decoder.Source(term));
    const int num_words = type.is_wide() ? 2 : 1;
    const int per_word = parts.size() / num_words;
    for (int i = 0; i < num_words; ++i) {
      EmitMove(decoder, decoder.Result(to) + i,
               Pack(decoder, &parts[i * per_word], per_word, type.bits / parts.size()),
               /*wide=*/false);
    }
  } else if (type == kPredicateType) {
    decoder.Emit(Lanewise([](uint32_t a) { return a != 0 ? 1u : 0u; }), decoder.Result(to),
                 {decoder.Source(from)});
  } else {
    EmitMove(decoder, decoder.Result(to), decoder.Source(from), type.is_wide());
  }
}

}  // namespace

bool DecodeSelection(Decoder& decoder, Statement& statement) {
  if (statement.opcode == "mov") {
    DecodeMove(decoder, statement);
  } else if (statement.opcode == "setp") {
    DecodeSetPredicate(decoder, statement);
  } else if (statement.opcode == "selp") {
    DecodeSelect(decoder, statement);
  } else {
    return false;
  }
  return true;
}

}  // namespace cistern::gpusim

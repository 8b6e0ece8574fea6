#include "common/model/formats/pickle.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "common/byte_reader.h"

namespace cistern {
namespace {

using Kind = PickleValue::Kind;

// A tensor takes about 20. With the limit on a pickle's bytes, this bounds its memory.
constexpr size_t kMaxValues = 1 << 17;

// Named as in Python's pickletools.
enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

absl::Status Malformed() { return Invalid("not a well-formed pickle"); }

// From two's complement, lowest byte first.
PickleValue LongOf(std::string_view bytes) {
  if (bytes.size() > sizeof(int64_t)) return {};
  const bool is_negative = !bytes.empty() && (bytes.back() & 0x80) != 0;
  int64_t number = is_negative ? -1 : 0;
  bytes.copy(reinterpret_cast<char*>(&number), bytes.size());
  return {.kind = Kind::kInteger, .number = number};
}

}  // namespace

// The stack machine that a pickle is a program for, without its means of calling anything.
class Pickle::Machine {
 public:
  Machine(std::string_view bytes, std::deque<PickleValue>& values)
      : size_bytes_(bytes.size()), input_(bytes), values_(values) {}

  absl::StatusOr<const PickleValue*> Run() {
    while (true) {
      const size_t position = size_bytes_ - input_.rest().size();
      const auto opcode = Opcode{input_.Take<uint8_t>()};
      if (opcode == Opcode::kStop && stack_.size() == 1) return stack_.back();
      const absl::Status status = Step(opcode);
      if (input_.overran()) return Invalid("the pickle is cut short");
      if (!status.ok()) return Invalid("{}, at byte {}", MessageOf(status), position);
    }
  }

 private:
  using Items = std::vector<const PickleValue*>;

  absl::Status Step(Opcode opcode) {
    // clang-format off
    switch (opcode) {
      case Opcode::kProto:           input_.Skip(1); return absl::OkStatus();
      case Opcode::kFrame:           input_.Skip(8); return absl::OkStatus();
      case Opcode::kMark:            return Mark();
      case Opcode::kStop:            return Malformed();

      case Opcode::kNone:            return Push({});
      case Opcode::kBinFloat:        input_.Skip(8); return Push({});
      case Opcode::kNewFalse:        return PushInteger(0);
      case Opcode::kNewTrue:         return PushInteger(1);
      case Opcode::kBinInt:          return PushInteger(input_.Take<int32_t>());
      case Opcode::kBinInt1:         return PushInteger(input_.Take<uint8_t>());
      case Opcode::kBinInt2:         return PushInteger(input_.Take<uint16_t>());
      case Opcode::kLong1:           return Push(LongOf(input_.Bytes(input_.Take<uint8_t>())));
      case Opcode::kBinBytes:
      case Opcode::kBinUnicode:      return PushString(input_.Bytes(input_.Take<uint32_t>()));
      case Opcode::kShortBinBytes:
      case Opcode::kShortBinUnicode: return PushString(input_.Bytes(input_.Take<uint8_t>()));

      case Opcode::kEmptyDict:       return Wrap(Kind::kDict, 0);
      case Opcode::kEmptyList:
      case Opcode::kEmptyTuple:      return Wrap(Kind::kSequence, 0);
      case Opcode::kTuple1:          return Wrap(Kind::kSequence, 1);
      case Opcode::kTuple2:          return Wrap(Kind::kSequence, 2);
      case Opcode::kTuple3:          return Wrap(Kind::kSequence, 3);
      case Opcode::kTuple:           return Wrap(Kind::kSequence, CloseMark());
      case Opcode::kAppend:          return Extend(Kind::kSequence, 1);
      case Opcode::kAppends:         return Extend(Kind::kSequence, CloseMark());
      case Opcode::kSetItem:         return Extend(Kind::kDict, 2);
      case Opcode::kSetItems:        return Extend(Kind::kDict, CloseMark());

      case Opcode::kBinPut:          return Remember(input_.Take<uint8_t>());
      case Opcode::kLongBinPut:      return Remember(input_.Take<uint32_t>());
      case Opcode::kMemoize:         return Remember(memo_.size());
      case Opcode::kBinGet:          return Recall(input_.Take<uint8_t>());
      case Opcode::kLongBinGet:      return Recall(input_.Take<uint32_t>());

      case Opcode::kGlobal:          return GlobalFromLines();
      case Opcode::kStackGlobal:     return Global();
      case Opcode::kReduce:          return Call();
      case Opcode::kBuild:           return Pop(1).status();  // An object's attributes are dropped.
      case Opcode::kBinPersId:       return Wrap(Kind::kPersistent, 1);
    }
    // clang-format on
    return Invalid("pickle opcode {:#04x} has no place among tensors", static_cast<int>(opcode));
  }

  absl::Status CheckValueCount() const {
    if (std::max({values_.size(), memo_.size(), marks_.size()}) < kMaxValues) return {};
    return Invalid("the pickle has more than {} values", kMaxValues);
  }

  absl::Status Push(PickleValue value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return CheckValueCount();
  }

  absl::Status PushInteger(int64_t number) {
    return Push({.kind = Kind::kInteger, .number = number});
  }

  absl::Status PushString(std::string_view text) {
    return Push({.kind = Kind::kString, .text = text});
  }

  absl::Status Mark() {
    marks_.push_back(stack_.size());
    return CheckValueCount();
  }

  // How many values can be popped: those above the last mark.
  size_t Depth() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  // Returns how many values were above the mark, or without one, more than can be popped.
  size_t CloseMark() {
    const size_t depth = Depth();
    if (marks_.empty()) return depth + 1;
    marks_.pop_back();
    return depth;
  }

  absl::StatusOr<Items> Pop(size_t count) {
    if (count > Depth()) return Malformed();
    Items items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  absl::Status Wrap(Kind kind, size_t count) {
    ASSIGN_OR_RETURN(Items items, Pop(count));
    return Push({.kind = kind, .items = std::move(items)});
  }

  absl::Status Extend(Kind kind, size_t count) {
    ASSIGN_OR_RETURN(const Items items, Pop(count));
    if (Depth() == 0 || stack_.back()->kind != kind) return Malformed();
    if (kind == Kind::kDict && count % 2 != 0) return Malformed();
    stack_.back()->items.insert(stack_.back()->items.end(), items.begin(), items.end());
    return absl::OkStatus();
  }

  absl::Status Remember(size_t key) {
    if (Depth() == 0) return Malformed();
    memo_[key] = stack_.back();
    return CheckValueCount();
  }

  absl::Status Recall(size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) return Malformed();
    stack_.push_back(found->second);
    return absl::OkStatus();
  }

  bool TopTwoAre(Kind lower, Kind upper) const {
    return Depth() >= 2 && stack_.end()[-2]->kind == lower && stack_.back()->kind == upper;
  }

  absl::Status Global() {
    return TopTwoAre(Kind::kString, Kind::kString) ? Wrap(Kind::kGlobal, 2) : Malformed();
  }

  absl::Status GlobalFromLines() {
    for (int line = 0; line < 2; ++line) {
      RETURN_IF_ERROR(PushString(input_.Bytes(input_.rest().find('\n'))));
      input_.Skip(1);
    }
    return Global();
  }

  absl::Status Call() {
    if (!TopTwoAre(Kind::kGlobal, Kind::kSequence)) return Malformed();
    if (stack_.end()[-2]->IsGlobal("collections", "OrderedDict") && stack_.back()->items.empty()) {
      stack_.resize(stack_.size() - 2);
      return Wrap(Kind::kDict, 0);
    }
    return Wrap(Kind::kCall, 2);
  }

  size_t size_bytes_;
  ByteReader input_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;  // Heights of the stack.
  absl::flat_hash_map<size_t, PickleValue*> memo_;
};

absl::StatusOr<Pickle> Pickle::Parse(std::string_view bytes) {
  Pickle pickle;
  ASSIGN_OR_RETURN(pickle.root_, Machine(bytes, pickle.values_).Run());
  return pickle;
}

}  // namespace cistern

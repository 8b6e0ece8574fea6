// Loads, stores and atomics. In all of them the address is sources[0] plus the immediate, and data
// moves as 32-bit words, which other steps pack and unpack.

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/machine/warp.h"
#include "tests/gpusim/ptx/decoder.h"
#include "tests/gpusim/ptx/lanewise.h"
#include "tests/gpusim/ptx/steps.h"

namespace cistern::gpusim {
namespace {

// Constant memory is global memory here. Local memory and parameters go by generic addresses.
enum class Space : uint8_t { kGlobal, kShared, kGeneric };

enum class AtomicOperation : uint8_t { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kCompareSwap };

bool IsIn(uint64_t window, uint64_t address) { return address >> 32 == window >> 32; }

// The lane's address, as a generic one.
template <Space kSpace>
uint64_t AddressOf(Warp& warp, const Instruction& instruction, int lane) {
  warp.current_lane = lane;
  const Row* base = &warp.rows[instruction.sources[0]];
  if (kSpace != Space::kShared) return GetLane<uint64_t>(base, lane) + instruction.immediate;
  return kSharedWindow | static_cast<uint32_t>(base->lane[lane] + instruction.immediate);
}

template <Space kSpace>
bool IsShared(uint64_t address) {
  return kSpace == Space::kShared || (kSpace == Space::kGeneric && IsIn(kSharedWindow, address));
}

std::byte* TouchPrivate(std::span<std::byte> bytes, const char* space, uint32_t offset,
                        uint32_t size, Access access) {
  if (offset % size != 0 || size_t{offset} + size > bytes.size()) {
    Fail(cudaErrorIllegalAddress, offset % size != 0 ? "misaligned " : "out-of-bounds ", space, " ",
         NameOf(access), " at ", Hex(offset));
  }
  return &bytes[offset];
}

// An access to anything but shared memory.
template <Space kSpace>
[[gnu::always_inline]] inline std::byte* Touch(Warp& warp, uint64_t address, uint32_t size,
                                               Access access) {
  Environment& environment = *warp.environment;
  if (kSpace == Space::kGeneric && IsIn(kLocalWindow, address)) {
    const size_t each = environment.program.local_bytes;
    return TouchPrivate(std::span(warp.local_memory).subspan(warp.current_lane * each, each),
                        "local", address, size, access);
  }
  if (kSpace == Space::kGeneric && IsIn(kParameterWindow, address) && access == Access::kRead) {
    return TouchPrivate(environment.parameters, "parameter", address, size, access);
  }
  if (access != Access::kWrite) environment.traffic.bytes_read += size;
  if (access != Access::kRead) environment.traffic.bytes_written += size;
  return environment.global.Touch(address, size, access);
}

template <Space kSpace, int kBytes>
void Load(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  constexpr int kWords = (kBytes + 3) / 4;
  Row* results[kWords];
  for (int i = 0; i < kWords; ++i) results[i] = &warp.rows[instruction.results[i]];
  ForEachLane(lanes, [&](int lane) {
    const uint64_t address = AddressOf<kSpace>(warp, instruction, lane);
    uint32_t words[kWords] = {};
    std::memcpy(words,
                IsShared<kSpace>(address)
                    ? warp.environment->shared.Read(address, kBytes, warp.AsAccessor(1u << lane))
                    : Touch<kSpace>(warp, address, kBytes, Access::kRead),
                kBytes);
    for (int i = 0; i < kWords; ++i) results[i]->lane[lane] = words[i];
  });
}

// A parameter by name is the same in every lane. Every thread starts with a few of these.
template <int kBytes>
void LoadParameter(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  uint32_t words[(kBytes + 3) / 4] = {};
  const uint64_t address = AddressOf<Space::kGeneric>(warp, instruction, std::countr_zero(lanes));
  std::memcpy(words, Touch<Space::kGeneric>(warp, address, kBytes, Access::kRead), kBytes);
  for (size_t i = 0; i < std::size(words); ++i) {
    Assign(warp.rows[instruction.results[i]], Broadcast(words[i]), lanes);
  }
}

template <Space kSpace, int kBytes>
void Store(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    const uint64_t address = AddressOf<kSpace>(warp, instruction, lane);
    uint32_t words[(kBytes + 3) / 4];
    for (size_t i = 0; i < std::size(words); ++i) {
      words[i] = warp.rows[instruction.sources[1 + i]].lane[lane];
    }
    if (IsShared<kSpace>(address)) {
      warp.environment->shared.Write(address, kBytes, words, warp.AsAccessor(1u << lane));
    } else {
      std::memcpy(Touch<kSpace>(warp, address, kBytes, Access::kWrite), words, kBytes);
    }
  });
}

struct Movers {
  Handler loads[3];  // By Space.
  Handler stores[3];
  Handler load_parameter;
};

template <int kBytes>
constexpr Movers MoversOf() {
  return {
      {Load<Space::kGlobal, kBytes>, Load<Space::kShared, kBytes>, Load<Space::kGeneric, kBytes>},
      {Store<Space::kGlobal, kBytes>, Store<Space::kShared, kBytes>,
       Store<Space::kGeneric, kBytes>},
      LoadParameter<kBytes>};
}

// By the base-2 logarithm of the size.
constexpr Movers kMovers[] = {MoversOf<1>(), MoversOf<2>(), MoversOf<4>(), MoversOf<8>(),
                              MoversOf<16>()};

template <typename T>
T Combine(AtomicOperation operation, T old, T b, T c) {
  if constexpr (std::is_integral_v<T>) {
    switch (operation) {
      case AtomicOperation::kAdd:
        return static_cast<std::make_unsigned_t<T>>(old) + b;
      case AtomicOperation::kMin:
        return std::min(old, b);
      case AtomicOperation::kMax:
        return std::max(old, b);
      case AtomicOperation::kAnd:
        return old & b;
      case AtomicOperation::kOr:
        return old | b;
      case AtomicOperation::kXor:
        return old ^ b;
      case AtomicOperation::kExchange:
        return b;
      case AtomicOperation::kCompareSwap:
        return old == b ? c : old;
    }
  }
  return old + b;
}

// Sources: a generic address, two operands, and the AtomicOperation.
template <typename T>
void Atomic(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const auto source = [&](int i) { return &warp.rows[instruction.sources[i]]; };
  const auto operation = static_cast<AtomicOperation>(source(3)->lane[0]);
  ForEachLane(lanes, [&](int lane) {
    const uint64_t address = AddressOf<Space::kGeneric>(warp, instruction, lane);
    std::byte* bytes =
        IsIn(kSharedWindow, address)
            ? warp.environment->shared.Update(address, sizeof(T), warp.AsAccessor(1u << lane))
            : Touch<Space::kGlobal>(warp, address, sizeof(T), Access::kAtomic);
    T old;
    std::memcpy(&old, bytes, sizeof(T));
    const T updated =
        Combine(operation, old, GetLane<T>(source(1), lane), GetLane<T>(source(2), lane));
    std::memcpy(bytes, &updated, sizeof(T));
    SetLane(&warp.rows[instruction.results[0]], lane, old);
  });
}

// Takes the state space. Zero for global, constant and generic addresses.
uint64_t TakeWindow(Statement& statement) {
  if (statement.TakeOneOf({"shared", "shared::cta"}) >= 0) return kSharedWindow;
  if (statement.Take("local")) return kLocalWindow;
  return statement.Take("param") ? kParameterWindow : 0;
}

// What ld and st have in common.
struct Transfer {
  Transfer(Decoder& decoder, Statement& statement, const Term& address)
      : type(statement.TakeType()),
        count(1 << (statement.TakeOneOf({"v2", "v4"}) + 1)),
        log_bytes(std::countr_zero(static_cast<unsigned>(count * type.bits / 8))),
        base(decoder.Source(Term{address.text})),
        offset(address.offset) {
    if (log_bytes > 4) Unsupported("accesses of more than 16 bytes");
    // These only steer caches.
    statement.TakeOneOf({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile"});
    statement.Take("nc");
    statement.Take("L1::no_allocate");
    statement.Take("L2::256B");
    const uint64_t window = TakeWindow(statement);
    if (window == kSharedWindow) {
      space = Space::kShared;
    } else if (statement.TakeOneOf({"global", "const"}) >= 0) {
      space = Space::kGlobal;
    } else {
      offset += window;
    }
    is_named_parameter = window == kParameterWindow && !decoder.IsRegister(address);
  }

  Handler load() const {
    const Movers& movers = kMovers[log_bytes];
    return is_named_parameter ? movers.load_parameter : movers.loads[static_cast<int>(space)];
  }
  Handler store() const { return kMovers[log_bytes].stores[static_cast<int>(space)]; }

  Type type;
  int count;
  int log_bytes;
  Reg base;
  int64_t offset;
  Space space = Space::kGeneric;
  bool is_named_parameter = false;
};

void DecodeLoad(Decoder& decoder, Statement& statement) {
  const Transfer transfer(decoder, statement, statement.operand(1)[0]);
  const Type type = transfer.type;
  const Operand& terms = statement.operand(0);
  const bool is_direct = type.is_wide() || (type.bits == 32 && !decoder.IsWideRegister(terms[0]));
  std::array<Reg, 4> words{};
  for (int i = 0; i < (transfer.count * type.bits + 31) / 32; ++i) {
    words[i] = !is_direct       ? decoder.Temporary()
               : type.is_wide() ? decoder.Result(terms.at(i / 2)) + i % 2
                                : decoder.Result(terms.at(i));
  }
  Instruction& load = decoder.Emit(transfer.load(), kSink, {transfer.base});
  load.results = words;
  load.immediate = transfer.offset;
  for (int i = 0; !is_direct && i < transfer.count; ++i) {
    const int bit = i * type.bits;
    EmitExtended(decoder, decoder.Result(terms.at(i)), decoder.IsWideRegister(terms[i]),
                 Extract(decoder, words[bit / 32], type, bit % 32), type);
  }
}

void DecodeStore(Decoder& decoder, Statement& statement) {
  const Transfer transfer(decoder, statement, statement.operand(0)[0]);
  std::vector<Reg> parts;
  for (const Term& term : statement.operand(1)) {
    parts.push_back(decoder.Source(term));
    if (transfer.type.is_wide()) parts.push_back(parts.back() + 1);
  }
  const int per_word = std::clamp(32 / transfer.type.bits, 1, transfer.count);
  std::array<Reg, 4> words{};
  for (size_t i = 0; i < parts.size() / per_word; ++i) {
    words.at(i) = Pack(decoder, &parts[i * per_word], per_word, transfer.type.bits);
  }
  decoder.Emit(transfer.store(), kSink, {transfer.base, words[0], words[1], words[2], words[3]})
      .immediate = transfer.offset;
}

// red is atom without a result.
void DecodeAtomic(Decoder& decoder, Statement& statement) {
  const Type type = statement.TakeType();
  const int operation =
      statement.TakeOneOf({"add", "min", "max", "and", "or", "xor", "exch", "cas"});
  if (operation < 0 || type.bits < 32 || type.packed) Unsupported("this operation");
  const Handler run = type == kF32       ? Atomic<float>
                      : type == kF64     ? Atomic<double>
                      : type.is_signed() ? (type.is_wide() ? Atomic<int64_t> : Atomic<int32_t>)
                                         : (type.is_wide() ? Atomic<uint64_t> : Atomic<uint32_t>);
  statement.Take("relaxed");
  statement.Take("global");
  statement.TakeOneOf({"cta", "gpu", "sys"});

  const int first = statement.opcode == "atom" ? 1 : 0;
  const Term& address = statement.operand(first)[0];
  Reg base = decoder.Source(Term{address.text});
  int64_t offset = address.offset;
  if (TakeWindow(statement) == kSharedWindow) {
    base = decoder.Compute(Lanewise([](uint32_t a, uint32_t b) { return kSharedWindow | (a + b); }),
                           {base, decoder.Constant(std::exchange(offset, 0))});
  }
  decoder
      .Emit(run, first == 1 ? decoder.Result(statement.operand(0)) : kSink,
            {base, decoder.Source(statement.operand(first + 1)),
             decoder.Source(statement.operands.back()), decoder.Constant(operation)})
      .immediate = offset;
}

void DecodeAddressConversion(Decoder& decoder, Statement& statement) {
  if (statement.TakeType() != kU64) Unsupported("32-bit generic addresses");
  statement.TakeOneOf({"global", "const"});
  const uint64_t window = TakeWindow(statement);
  decoder.Emit(AddWide, decoder.Result(statement.operand(0)),
               {decoder.Source(statement.operand(1)),
                decoder.Constant(statement.Take("to") ? -window : window)});
}

}  // namespace

bool DecodeMemory(Decoder& decoder, Statement& statement) {
  const std::string_view opcode = statement.opcode;
  if (opcode == "ld" || opcode == "ldu") {
    DecodeLoad(decoder, statement);
  } else if (opcode == "st") {
    DecodeStore(decoder, statement);
  } else if (opcode == "atom" || opcode == "red") {
    DecodeAtomic(decoder, statement);
  } else if (opcode == "cvta") {
    DecodeAddressConversion(decoder, statement);
  } else {
    return false;
  }
  return true;
}

}  // namespace cistern::gpusim

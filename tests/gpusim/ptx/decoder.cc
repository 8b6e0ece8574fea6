#include "tests/gpusim/ptx/decoder.h"

#include <algorithm>
#include <cctype>
#include <limits>
#include <optional>
#include <utility>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/ptx/lanewise.h"
#include "tests/gpusim/ptx/steps.h"

namespace cistern::gpusim {
namespace {

constexpr uint32_t kSharedGapBytes = 1024;
// A placeholder for the address of dynamic shared memory, until the static variables are laid out.
constexpr uint64_t kDynamicShared = std::numeric_limits<uint64_t>::max();

std::optional<Reg> SpecialRegister(std::string_view name) {
  if (name == "%laneid") return kLaneIndex;
  constexpr std::pair<std::string_view, Reg> kVectors[] = {{"%tid.", kThreadIndex},
                                                           {"%ntid.", kBlockSize},
                                                           {"%ctaid.", kBlockIndex},
                                                           {"%nctaid.", kGridSize}};
  for (const auto& [prefix, x] : kVectors) {
    if (name.starts_with(prefix)) return x + (name.back() - 'x');
  }
  return std::nullopt;
}

const Term& OnlyTerm(const Operand& operand) {
  if (operand.size() != 1) Unsupported("a vector or a pair here");
  return operand[0];
}

}  // namespace

Program Decoder::DecodeKernel() && {
  try {
    DecodeHeading();
    DecodeBody();
  } catch (const Fault& fault) {
    Fail(fault.code, program_.locations[blank_.location], ": ", fault.message);
  }
  blank_.guard = kSink;
  Emit(nullptr).flow = Flow::kExit;
  for (const auto& [index, label] : branches_) {
    if (!labels_.contains(label)) Fail(cudaErrorInvalidPtx, "there is no label ", label);
    program_.code[index].immediate = labels_[label];
  }
  program_.dynamic_shared_offset = RoundUp(shared_end_ + kSharedGapBytes, kSharedGapBytes);
  if (dynamic_shared_ != kSink) {
    program_.constants.push_back({dynamic_shared_, program_.dynamic_shared_offset});
  }
  return std::move(program_);
}

void Decoder::DecodeHeading() {
  while (!lexer_.Accept(")")) {
    Declare(ParseDeclaration(lexer_));
    lexer_.Accept(",");
  }
  while (lexer_.Peek() != "{") {
    const std::string_view directive = lexer_.Next();
    if (directive == ".maxntid") {
      program_.max_threads = lexer_.NextNumber();
      while (lexer_.Accept(",")) program_.max_threads *= lexer_.NextNumber();
    } else if (directive == ".minnctapersm" || directive == ".maxnreg") {
      lexer_.NextNumber();
    } else {
      Unsupported("the directive ", directive);
    }
  }
}

void Decoder::DecodeBody() {
  do {
    Lexer ahead = lexer_;
    const std::string_view token = ahead.Next();
    if (lexer_.Accept("{")) {
      scopes_.emplace_back();
    } else if (lexer_.Accept("}")) {
      scopes_.pop_back();
    } else if (lexer_.Accept(".reg")) {
      DecodeRegisters();
    } else if (lexer_.Accept(".loc")) {
      DecodeLocation();
    } else if (lexer_.Accept(".pragma")) {
      lexer_.Next();
      lexer_.Expect(";");
    } else if (token == ".shared" || token == ".local") {
      Declare(ParseDeclaration(lexer_));
      lexer_.Expect(";");
    } else if (token == ".param") {
      Unsupported("calls of functions that were not inlined");
    } else if (ahead.Accept(":")) {
      if (!labels_.emplace(token, program_.code.size()).second) Unsupported("two labels ", token);
      lexer_ = ahead;
    } else if (!lexer_.Accept(";")) {
      DecodeStatement();
    }
  } while (!scopes_.empty());
}

void Decoder::DecodeRegisters() {
  const std::string_view type_name = lexer_.Next();
  const std::optional<Type> type = Type::Named(type_name.substr(1));
  if (!type) Unsupported("registers of type ", type_name);
  do {
    const std::string name(lexer_.Next());
    if (lexer_.Accept("<")) {
      const uint64_t count = lexer_.NextNumber();
      for (uint64_t i = 0; i < count; ++i) scopes_.back()[Cat(name, i)] = {*type};
      lexer_.Expect(">");
    } else {
      scopes_.back()[name] = {*type};
    }
  } while (lexer_.Accept(","));
  lexer_.Expect(";");
}

// .loc file line column {, function_name label, inlined_at file line column}
void Decoder::DecodeLocation() {
  const auto next_position = [&] {
    return SourcePosition{lexer_.NextNumber(), lexer_.NextNumber(), lexer_.NextNumber()};
  };
  const SourcePosition position = next_position();
  std::string text = Cat(module_.FileName(position[0]), ":", position[1]);
  if (lexer_.Accept(",")) {
    while (lexer_.Next() != "inlined_at") {
    }
    text += Cat(" from ", program_.locations[locations_[next_position()]]);
  }
  uint16_t& location = locations_[position];
  if (program_.locations[location] != text) {
    const bool has_room = program_.locations.size() <= std::numeric_limits<uint16_t>::max();
    location = has_room ? program_.locations.size() : 0;
    if (has_room) program_.locations.push_back(std::move(text));
  }
  blank_.location = location;
}

void Decoder::DecodeStatement() {
  Statement statement = ParseStatement(lexer_);
  temporaries_in_use_ = 0;
  try {
    blank_.guard = statement.guard ? Source(Term{statement.guard->text}) : kSink;
    blank_.guard_inverted = statement.guard && statement.guard->inverted;
    // DecodeFloat goes by the type as well, and leaves the rest of `add` to DecodeInteger.
    const bool known = DecodeMemory(*this, statement) || DecodeSelection(*this, statement) ||
                       DecodeControl(*this, statement) || DecodeConversion(*this, statement) ||
                       DecodeMatrix(*this, statement) || DecodeAsyncCopy(*this, statement) ||
                       DecodeFloat(*this, statement) || DecodeInteger(*this, statement);
    if (!known) Unsupported("this opcode");
    if (!statement.modifiers.empty()) Unsupported("the modifier .", statement.modifiers[0]);
  } catch (const Fault& fault) {
    Fail(fault.code, statement.mnemonic, ": ", fault.message);
  }
}

void Decoder::Declare(const Declaration& variable) {
  uint64_t& address = symbols_[variable.name];
  if (variable.space == ".param") {
    address = RoundUp(program_.parameter_bytes, variable.alignment);
    program_.parameters.push_back({static_cast<uint32_t>(address), variable.size});
    program_.parameter_bytes = address + variable.size;
  } else if (variable.space == ".local") {
    address = RoundUp(program_.local_bytes, variable.alignment);
    program_.local_bytes = RoundUp(address + variable.size, 16);
  } else if (variable.space != ".shared") {
    address = module_.AddressOf(variable);
  } else if (variable.size == 0) {
    address = kDynamicShared;
  } else {
    // The variable gets only the alignment that it declares, so code that assumes more is caught.
    address = RoundUp(shared_end_ + kSharedGapBytes, kSharedGapBytes) +
              variable.alignment % kSharedGapBytes;
    shared_end_ = address + variable.size;
    program_.shared_variables.push_back({static_cast<uint32_t>(address), variable.size});
    program_.static_shared_bytes =
        RoundUp(program_.static_shared_bytes, variable.alignment) + variable.size;
  }
}

Decoder::Register* Decoder::FindRegister(std::string_view name) {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    const auto found = scope->find(name);
    if (found == scope->end()) continue;
    Register& result = found->second;
    if (result.reg == kSink) result.reg = NewRows(result.type.is_wide() ? 2 : 1);
    return &result;
  }
  return nullptr;
}

uint64_t Decoder::AddressOf(std::string_view symbol) {
  if (!symbols_.contains(symbol)) {
    const std::optional<Declaration> variable = module_.FindVariable(symbol);
    if (!variable) Unsupported("the name ", symbol);
    Declare(*variable);
  }
  return symbols_[symbol];
}

Reg Decoder::NewRows(int count) {
  return std::exchange(program_.num_rows, program_.num_rows + count);
}

Reg Decoder::Source(const Term& term) {
  if (std::isdigit(term.text[0])) {
    const uint64_t value = ParseNumber(term.text);
    return Constant((term.negative ? -value : value) + term.offset);
  }
  if (term.text == "WARP_SZ") return Constant(kWarpSize);
  if (term.negative) Unsupported("a negated name");
  if (const Register* found = FindRegister(term.text)) {
    if (term.offset != 0) Unsupported("a register with an offset here");
    if (!term.inverted) return found->reg;
    return Compute(Lanewise([](uint32_t p) { return p ^ 1; }), {found->reg});
  }
  if (const std::optional<Reg> special = SpecialRegister(term.text)) return *special;

  const uint64_t address = AddressOf(term.text);
  if (address != kDynamicShared) return Constant(address + term.offset);
  if (dynamic_shared_ == kSink) dynamic_shared_ = NewRows(2);
  if (term.offset == 0) return dynamic_shared_;
  return Compute(AddWide, {dynamic_shared_, Constant(term.offset)});
}

Reg Decoder::Source(const Operand& operand) { return Source(OnlyTerm(operand)); }

Reg Decoder::Result(const Term& term) {
  if (term.text == "_") return kSink;
  const Register* found = FindRegister(term.text);
  if (found == nullptr) Unsupported("a result in ", term.text);
  return found->reg;
}

Reg Decoder::Result(const Operand& operand) { return Result(OnlyTerm(operand)); }

bool Decoder::IsRegister(const Term& term) { return FindRegister(term.text) != nullptr; }

bool Decoder::IsWideRegister(const Term& term) {
  const Register* found = FindRegister(term.text);
  return found != nullptr && found->type.is_wide();
}

bool Decoder::IsPredicate(const Term& term) {
  const Register* found = FindRegister(term.text);
  return found != nullptr && found->type == kPredicateType;
}

Reg Decoder::Constant(uint64_t value) {
  Reg& reg = constants_[value];
  if (reg == kSink) {
    reg = NewRows(2);
    program_.constants.push_back({reg, value});
  }
  return reg;
}

Reg Decoder::Temporary() {
  if (temporaries_in_use_ == temporaries_.size()) temporaries_.push_back(NewRows(2));
  return temporaries_[temporaries_in_use_++];
}

Instruction& Decoder::Emit(Handler run, Reg result, std::initializer_list<Reg> sources) {
  Instruction& instruction = program_.code.emplace_back(blank_);
  instruction.run = run;
  instruction.results[0] = result;
  std::copy(sources.begin(), sources.end(), instruction.sources.begin());
  return instruction;
}

Reg Decoder::Compute(Handler run, std::initializer_list<Reg> sources, int64_t immediate) {
  const Reg result = Temporary();
  Emit(run, result, sources).immediate = immediate;
  return result;
}

void Decoder::EmitBranch(std::string_view label) {
  branches_[program_.code.size()] = label;
  Emit(nullptr).flow = Flow::kBranch;
}

}  // namespace cistern::gpusim

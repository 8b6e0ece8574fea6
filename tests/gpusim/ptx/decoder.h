#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/gpusim/machine/program.h"
#include "tests/gpusim/ptx/module.h"
#include "tests/gpusim/ptx/syntax.h"

namespace cistern::gpusim {

// Turns one kernel's text into a Program. A statement may become several instructions: narrow
// types and most modifiers are extra steps around a plain operation, which keeps handlers few.
class Decoder {
 public:
  // The lexer is just after the parenthesis that opens the kernel's parameters.
  Decoder(Module& module, Lexer lexer) : module_(module), lexer_(lexer) {}

  Program DecodeKernel() &&;

  // The rest is for the functions that decode a statement.

  // A register that holds the term's value. Literals and addresses of symbols get constant ones.
  Reg Source(const Term& term);
  Reg Source(const Operand& operand);
  Reg Result(const Term& term);
  Reg Result(const Operand& operand);
  bool IsWideRegister(const Term& term);
  bool IsPredicate(const Term& term);
  bool IsRegister(const Term& term);

  // Both are 64 bits wide. A temporary lasts until the end of the statement.
  Reg Constant(uint64_t value);
  Reg Temporary();

  // Appends an instruction with the statement's guard. The reference lasts until the next one.
  Instruction& Emit(Handler run, Reg result = kSink, std::initializer_list<Reg> sources = {});
  // Emits into a new temporary, and returns that.
  Reg Compute(Handler run, std::initializer_list<Reg> sources, int64_t immediate = 0);
  void EmitBranch(std::string_view label);

 private:
  struct Register {
    Type type;
    Reg reg = kSink;  // Until its first use.
  };
  using Scope = std::map<std::string, Register, std::less<>>;
  using SourcePosition = std::array<uint64_t, 3>;  // File, line and column.

  void DecodeHeading();
  void DecodeBody();
  void DecodeRegisters();
  void DecodeLocation();
  void DecodeStatement();
  void Declare(const Declaration& variable);

  Register* FindRegister(std::string_view name);
  uint64_t AddressOf(std::string_view symbol);
  Reg NewRows(int count);

  Module& module_;
  Lexer lexer_;
  Program program_;

  std::vector<Scope> scopes_;
  std::map<std::string_view, uint64_t> symbols_;  // Addresses, each in its own state space.
  std::map<uint64_t, Reg> constants_;
  std::vector<Reg> temporaries_;
  size_t temporaries_in_use_ = 0;
  uint32_t shared_end_ = 0;
  Reg dynamic_shared_ = kSink;

  std::map<std::string_view, size_t> labels_;
  std::map<size_t, std::string_view> branches_;
  std::map<SourcePosition, uint16_t> locations_;
  Instruction blank_;  // With the guard and the location of the statement.
};

// Each returns false for an opcode that is not its own, and throws if it cannot decode one that is.
bool DecodeAsyncCopy(Decoder& decoder, Statement& statement);
bool DecodeControl(Decoder& decoder, Statement& statement);
bool DecodeConversion(Decoder& decoder, Statement& statement);
bool DecodeFloat(Decoder& decoder, Statement& statement);
bool DecodeInteger(Decoder& decoder, Statement& statement);
bool DecodeMatrix(Decoder& decoder, Statement& statement);
bool DecodeMemory(Decoder& decoder, Statement& statement);
bool DecodeSelection(Decoder& decoder, Statement& statement);

}  // namespace cistern::gpusim

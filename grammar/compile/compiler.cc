#include "grammar/compile/compiler.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <new>
#include <nlohmann/json.hpp>

#include "common/field_error.h"
#include "common/grammars/channel.h"
#include "grammar/compile/packed_grammar.h"
#include "grammar/confinement.h"
#include "grammar/pieces/piece_format.h"

namespace cistern::compiler {
namespace {

using nlohmann::json;

// XGrammar's message, without the time and the place in its source that it may start with.
absl::Status Refusal(const std::exception& error) {
  std::string_view text = error.what();
  if (text.starts_with('[')) text.remove_prefix(std::min(text.find(": ") + 2, text.size()));
  return Invalid("cannot be compiled: {}", text.substr(0, text.find('\n')));
}

absl::StatusOr<std::string> CompileFormat(json format) {
  try {
    const std::string tag = json{{"type", "structural_tag"}, {"format", std::move(format)}}.dump();
    const auto parsed = xgrammar::Grammar::FromStructuralTag(tag);
    if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&parsed)) {
      return std::visit(Refusal, *error);
    }
    return OptimizeAndPack(std::get<xgrammar::Grammar>(parsed));
  } catch (const std::exception& error) {
    return Refusal(error);
  }
}

// Replaces each {"type": "piece", "index": N} by formats[N].
absl::Status InsertPieces(json& node, const std::vector<json>& formats) {
  if (node.contains("type") && node["type"] == "piece") {
    const json index = node["index"];
    if (!index.is_number_unsigned() || index >= formats.size()) {
      return absl::InternalError("a grammar's structure names a piece that it does not have");
    }
    node = formats[index];
  } else if (node.is_structured()) {
    for (json& child : node) RETURN_IF_ERROR(InsertPieces(child, formats));
  }
  return absl::OkStatus();
}

void SendAll(Channel& channel, const Report& report) {
  channel.Send(report);
  channel.Flush();
  while (channel.unsent_bytes() > 0) channel.Wait();
}

absl::StatusOr<std::string> Compile(const Order& order, Channel& channel) {
  const Grammar& grammar = order.grammar;
  std::vector<json> formats;
  for (const GrammarPiece& piece : grammar.pieces) {
    SendAll(channel, Working{piece.field});
    ASSIGN_OR_RETURN(json format, PieceFormat(piece));
    if (order.tries_each_piece && grammar.pieces.size() > 1) {
      const absl::Status status = CompileFormat(format).status();
      if (!status.ok()) return FieldError(piece.field, MessageOf(status));
    }
    formats.push_back(std::move(format));
  }

  SendAll(channel, Working{std::string(grammar_protocol::MainFieldOf(grammar))});
  json structure = json::parse(grammar.structure, nullptr, /*allow_exceptions=*/false);
  if (structure.is_discarded()) return absl::InternalError("a grammar's structure is not JSON");
  RETURN_IF_ERROR(InsertPieces(structure, formats));
  formats.clear();
  return CompileFormat(std::move(structure));
}

}  // namespace

int Main() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "cistern-compile");
  std::set_new_handler([] { _exit(kOutOfMemoryStatus); });

  Channel channel(Descriptor(STDOUT_FILENO), grammar_protocol::kMaxCallBytes);
  std::optional<Order> order;
  while (!order && channel.Wait()) order = channel.Receive<Order>();
  if (!order) return 1;

  const Order::Limits& limits = order->limits;
  LimitMemory(limits.memory_bytes);
  LimitCpuTime(std::chrono::milliseconds(limits.cpu_milliseconds));
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + limits.niceness);
  absl::StatusOr<std::string> packed = Compile(*order, channel);
  LimitCpuTime({});

  if (!packed.ok()) {
    SendAll(channel, grammar_protocol::Outcome::From(packed.status()));
  } else if (std::ssize(*packed) > limits.packed_bytes) {
    return kOutOfMemoryStatus;
  } else {
    SendAll(channel, Compiled{*std::move(packed)});
  }
  return 0;
}

}  // namespace cistern::compiler

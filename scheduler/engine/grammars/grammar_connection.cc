#include "scheduler/engine/grammars/grammar_connection.h"

#include <absl/strings/ascii.h>
#include <openssl/sha.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>

#include "common/grammars/memory.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {
namespace {

namespace protocol = grammar_protocol;

constexpr int kPingsPerTimeout = 8;

protocol::Vocabulary VocabularyOf(const Tokenizer& tokenizer,
                                  const GrammarProcessOptions& options) {
  protocol::Vocabulary vocabulary{.memory_bytes = options.memory_bytes};
  vocabulary.sizes.reserve(options.vocab_size);
  for (TokenId token = 0; token < options.vocab_size; ++token) {
    if (tokenizer.IsSpecial(token)) {
      vocabulary.sizes.push_back(protocol::Vocabulary::kSpecial);
    } else {
      const std::string_view bytes = tokenizer.TokenBytes(token);
      vocabulary.sizes.push_back(static_cast<int32_t>(bytes.size()));
      vocabulary.bytes += bytes;
    }
  }
  return vocabulary;
}

protocol::Digest Sha256(std::string_view bytes) {
  protocol::Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

protocol::Digest DigestOf(const Tenant& tenant, const Grammar& grammar) {
  return Sha256(wire::Encode(tenant) + wire::Encode(Sha256(wire::Encode(grammar))));
}

std::optional<RequestId> CulpritIn(std::string_view last_words) {
  const size_t prefix = last_words.find(protocol::kCulpritPrefix);
  if (prefix == std::string_view::npos) return std::nullopt;
  last_words.remove_prefix(prefix + protocol::kCulpritPrefix.size());
  uint64_t id = 0;
  if (std::from_chars(last_words.begin(), last_words.end(), id).ec != std::errc()) return {};
  return RequestId(id);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrammarConnection>> GrammarConnection::Start(
    const Tokenizer& tokenizer, const GrammarProcessOptions& options, Listener listener) {
  ASSIGN_OR_RETURN(auto sockets, MakeSocketPair());
  ASSIGN_OR_RETURN(auto errors, MakeSocketPair());
  ASSIGN_OR_RETURN(auto child, ChildProcess::Start({options.program}, sockets.second.get(),
                                                   errors.second.get()));
  std::unique_ptr<GrammarConnection> connection(
      new GrammarConnection(std::move(child), std::move(sockets.first), std::move(errors.first),
                            options, std::move(listener)));
  connection->Send(VocabularyOf(tokenizer, options));
  return connection;
}

GrammarConnection::GrammarConnection(std::unique_ptr<ChildProcess> child, Descriptor socket,
                                     Descriptor errors, const GrammarProcessOptions& options,
                                     Listener listener)
    : child_(std::move(child)),
      channel_(std::move(socket), protocol::kMaxReplyBytes),
      errors_(std::move(errors)),
      options_(options),
      listener_(std::move(listener)) {}

void GrammarConnection::Open(GrammarOpening opening) {
  auto& [request, grammar, tenant, stop_tokens, was_open] = opening;
  if (std::cmp_greater(wire::SizeOf(*grammar), kMaxGrammarBytes)) {
    const absl::Status error =
        Invalid("is too large: a request's grammar may have {} bytes in all", kMaxGrammarBytes);
    listener_.on_opened(request,
                        protocol::Outcome::From(error).ToStatus(protocol::MainFieldOf(*grammar)));
    return;
  }
  if (idle()) last_heard_ = clock_.Now();
  const protocol::Digest digest = DigestOf(tenant, *grammar);
  requests_[request] = {std::move(grammar), digest};
  Send(protocol::Open{request.value(), digest, std::move(stop_tokens), was_open});
}

void GrammarConnection::Query(std::vector<MaskQuery> queries) {
  std::vector<protocol::Query> call;
  call.reserve(queries.size());
  for (auto& [choice, new_tokens] : queries) {
    call.push_back({choice.request.value(), choice.choice, std::move(new_tokens)});
  }
  Send(std::move(call));
}

void GrammarConnection::Close(RequestId request) {
  if (requests_.erase(request) == 0) return;
  Send(protocol::Close{request.value()});
  ++num_unacknowledged_;
}

bool GrammarConnection::Exchange() {
  while (std::optional<protocol::Reply> reply = channel_.Receive<protocol::Reply>()) {
    last_heard_ = clock_.Now();
    if (!std::visit([this](auto& message) { return Handle(message); }, *reply)) {
      fault_ = "sent a reply that makes no sense";
      return false;
    }
  }
  if (channel_.ended() || !CheckSilence()) return false;
  channel_.Flush();
  return true;
}

GrammarConnection::Loss GrammarConnection::End() {
  // A process that has closed its socket is about to be gone, and its own ending says more.
  if (!fault_.empty() || !child_->WaitFor(std::chrono::seconds(1))) child_->Kill();
  child_->WaitFor(options_.silence_timeout);
  std::string words(kKiB, '\0');
  words.resize(std::max<ssize_t>(recv(errors_.get(), words.data(), words.size(), MSG_DONTWAIT), 0));
  absl::StripAsciiWhitespace(&words);

  Loss loss{.ending = fault_.empty() ? child_->Ending().value_or("hung up") : fault_,
            .culprit = CulpritIn(words)};
  if (loss.culprit && requests_.contains(*loss.culprit)) {
    loss.cause = protocol::Outcome::From(Invalid("crashed or stalled the grammar process"))
                     .ToStatus(MainFieldOf(*loss.culprit));
  } else {
    loss.culprit.reset();
    loss.cause = absl::UnavailableError("the grammar process " + loss.ending);
  }
  if (!words.empty()) loss.ending += ": " + words;
  return loss;
}

bool GrammarConnection::Handle(const protocol::State& state) {
  ready_ = true;
  listener_.on_state(state);
  return --num_unacknowledged_ >= 0;
}

bool GrammarConnection::Handle(const protocol::SourceWanted& wanted) {
  // If there is none, the process will learn from a Close that is on its way.
  const auto found = std::ranges::find(requests_, wanted.digest,
                                       [](const auto& entry) { return entry.second.digest; });
  if (found != requests_.end()) Send(protocol::Source{wanted.digest, *found->second.grammar});
  return true;
}

bool GrammarConnection::Handle(const protocol::Opened& opened) {
  listener_.on_state(opened.state);
  const RequestId request(opened.request);
  if (!requests_.contains(request)) return true;
  absl::Status status = opened.outcome.ToStatus(MainFieldOf(request));
  if (!status.ok()) requests_.erase(request);
  listener_.on_opened(request, std::move(status));
  return true;
}

bool GrammarConnection::Handle(protocol::Answers& reply) {
  std::vector<TokenMask> masks;
  for (std::vector<uint32_t>& words : reply.masks) {
    if (std::ssize(words) != MaskWordsFor(options_.vocab_size)) return false;
    masks.push_back(std::make_shared<const std::vector<uint32_t>>(std::move(words)));
  }
  std::vector<MaskAnswer> answers;
  for (const protocol::Answers::Answer& answer : reply.answers) {
    const ChoiceId choice{RequestId(answer.request), answer.choice};
    if (answer.outcome.code != 0) {
      answers.push_back({choice, answer.outcome.ToStatus(MainFieldOf(choice.request))});
    } else if (answer.mask < masks.size()) {
      answers.push_back({choice, masks[answer.mask]});
    } else {
      return false;
    }
  }
  listener_.on_state(reply.state);
  listener_.on_masks(std::move(answers));
  return true;
}

bool GrammarConnection::CheckSilence() {
  if (idle()) return true;
  const auto silence = clock_.Now() - last_heard_;
  if (silence > options_.silence_timeout) {
    fault_ = "stopped answering";
    return false;
  }
  if (num_unacknowledged_ == 0 && silence > options_.silence_timeout / kPingsPerTimeout) {
    Send(protocol::Ping());
    ++num_unacknowledged_;
  }
  return true;
}

std::string_view GrammarConnection::MainFieldOf(RequestId request) const {
  const auto found = requests_.find(request);
  return found == requests_.end() ? "" : protocol::MainFieldOf(*found->second.grammar);
}

}  // namespace cistern

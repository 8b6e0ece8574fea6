#include "scheduler/text/tokenizer/files/tokenizer_file.h"

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/units.h"

namespace cistern::tokenizer {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxFileBytes = kGiB;

// Handles the JSON parser's events within model.vocab or model.merges.
class TableReader {
 public:
  TableReader(bool is_vocab, ModelTables& tables) : is_vocab_(is_vocab), tables_(&tables) {}

  void Open(bool is_object) {
    ++depth_;
    if (is_object != is_vocab_ || depth_ > (is_vocab_ ? 1 : 2)) Reject();
    num_parts_ = 0;
  }

  // Returns true at the end of the table.
  bool Close() {
    if (depth_ == 2 && num_parts_ != 2) Reject();
    return --depth_ == 0;
  }

  void Number(std::string_view key, uint64_t id) {
    if (!is_vocab_ || id >= kMaxVocabSize) {
      Reject();
      return;
    }
    tables_->tokens.Append(key);
    tables_->ids.push_back(static_cast<TokenId>(id));
  }

  // A merge is either ["left", "right"] or "left right".
  void String(std::string_view text) {
    if (depth_ == 2) {
      tables_->merges.Append(text);
      ++num_parts_;
    } else if (is_vocab_ || !tables_->AddMerge(text)) {
      Reject();
    }
  }

  void Reject() {
    if (!tables_->status.ok()) return;
    tables_->status = is_vocab_
                          ? Invalid("model.vocab must map tokens to ids under {}", kMaxVocabSize)
                          : Invalid("model.merges must be a list of pairs of tokens");
  }

 private:
  bool is_vocab_;
  ModelTables* tables_;
  int depth_ = 0;
  int num_parts_ = 0;
};

// Builds a JSON tree of the file, except for model.vocab and model.merges, which go to a
// TableReader.
class FileReader final : public Json::json_sax_t {
 public:
  FileReader(Json& settings, ModelTables& tables) : settings_(&settings), tables_(&tables) {}

  const absl::Status& status() const { return status_; }

  // For a file that is the vocabulary alone.
  void ExpectVocab() { table_.emplace(/*is_vocab=*/true, *tables_); }

  bool null() override { return Scalar(nullptr); }
  bool boolean(bool value) override { return Scalar(value); }
  bool number_integer(int64_t value) override { return Scalar(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Scalar(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool number_unsigned(uint64_t value) override {
    if (!table_) return Scalar(value);
    table_->Number(key_, value);
    return true;
  }

  bool string(std::string& value) override {
    if (!table_) return Scalar(value);
    table_->String(value);
    return true;
  }

  bool key(std::string& value) override {
    key_ = value;
    return true;
  }

  bool start_object(size_t /*size*/) override { return Open(/*is_object=*/true); }
  bool start_array(size_t /*size*/) override { return Open(/*is_object=*/false); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    status_ = Invalid("not valid JSON at byte {}", position);
    return false;
  }

 private:
  bool Scalar(Json value) {
    if (table_) {
      table_->Reject();
    } else {
      Insert(std::move(value));
    }
    return true;
  }

  Json& Insert(Json value) {
    if (open_.empty()) return *settings_ = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_object()) return parent[key_] = std::move(value);
    return parent.emplace_back(std::move(value));
  }

  bool Open(bool is_object) {
    if (!table_ && open_.size() == 2 && in_model_ && (key_ == "vocab" || key_ == "merges")) {
      table_.emplace(key_ == "vocab", *tables_);
    }
    if (table_) {
      table_->Open(is_object);
      return true;
    }
    if (open_.size() == kMaxDepth) {
      status_ = Invalid("JSON is nested more than {} deep", kMaxDepth);
      return false;
    }
    if (open_.size() == 1) in_model_ = is_object && key_ == "model";
    open_.push_back(&Insert(is_object ? Json::object() : Json::array()));
    return true;
  }

  bool Close() {
    if (!table_) {
      open_.pop_back();
    } else if (table_->Close()) {
      table_.reset();
    }
    return true;
  }

  Json* settings_;
  ModelTables* tables_;
  std::vector<Json*> open_;  // The containers being filled, outermost first.
  std::string key_;          // The last one read.
  bool in_model_ = false;
  std::optional<TableReader> table_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<ModelTables> TokenizerFile::ParseVocab(std::string_view json) {
  if (json.size() > kMaxFileBytes) return Invalid("a tokenizer file may have at most 1 GiB");
  Json no_settings;
  ModelTables tables;
  FileReader reader(no_settings, tables);
  reader.ExpectVocab();
  if (!Json::sax_parse(json, &reader)) return reader.status();
  if (!tables.status.ok()) return Invalid("must map tokens to ids under {}", kMaxVocabSize);
  return tables;
}

absl::StatusOr<TokenizerFile> TokenizerFile::Parse(std::string_view json) {
  if (json.size() > kMaxFileBytes) return Invalid("a tokenizer file may have at most 1 GiB");
  auto settings = std::make_shared<Json>();
  ModelTables tables;
  FileReader reader(*settings, tables);
  if (!Json::sax_parse(json, &reader)) return reader.status();
  if (!settings->is_object()) {
    return Invalid("expected a JSON object, found {}", settings->type_name());
  }
  return TokenizerFile{std::move(settings), std::move(tables)};
}

absl::StatusOr<TokenizerFile> TokenizerFile::ParseAndFree(std::string&& json) {
  const std::string owned = std::move(json);
  return Parse(owned);
}

}  // namespace cistern::tokenizer

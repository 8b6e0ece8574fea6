#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/descriptor.h"
#include "common/status.h"
#include "scheduler/cli/batch/row_splitter.h"

namespace cistern {

// The file or pipe that a job's rows come from. Every error names it. One thread at a time may use
// it.
class BatchInput {
 public:
  // "-" is stdin. Without a `format`, the name's extension decides. A file is read through once, to
  // count its rows, so a fault in its structure is found before any work.
  static absl::StatusOr<std::unique_ptr<BatchInput>> Open(const std::string& path,
                                                          std::optional<InputFormat> format);

  const std::string& name() const { return name_; }
  const Descriptor& file() const { return file_; }
  std::optional<int64_t> num_rows() const { return num_rows_; }  // Unknown for a pipe.
  bool is_json_read_as_text() const { return rows_->is_json_read_as_text(); }

  // As RowSplitter::Next. It gives up with CANCELLED soon after `should_stop` returns true.
  absl::StatusOr<std::optional<RowText>> Next(int64_t max_bytes,
                                              const std::function<bool()>& should_stop);

 private:
  BatchInput(std::string name, Descriptor file) : name_(std::move(name)), file_(std::move(file)) {}

  absl::Status Begin(InputFormat format);
  absl::StatusOr<std::string> Read() const;

  std::string name_;
  Descriptor file_;
  std::optional<int64_t> num_rows_;
  std::optional<RowSplitter> rows_;
  const std::function<bool()>* should_stop_ = nullptr;  // During Next.
};

}  // namespace cistern

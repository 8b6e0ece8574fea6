#include "scheduler/batch/output/row_writer.h"

namespace cistern {
namespace {

std::string_view CodeOf(const HttpError& error) {
  if (!error.code.empty()) return error.code;
  if (error.status == 413) return "request_too_large";
  return error.status >= 500 ? "server_error" : "invalid_request";
}

absl::Status Drain(ReplyCoroutine writing, JsonWriter& json, OutputFile& output) {
  for (bool more = true; more;) {
    more = writing.Resume() != Progress::kDone;
    RETURN_IF_ERROR(output.Write(json.Take()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteRow(const Row& row, const JobStamp& job, Attempt* attempt, OutputFile& output) {
  JsonWriter json;
  json.BeginObject().Key("id").String(RowId{job, row.digest}.ToString()).Key("custom_id");
  RETURN_IF_ERROR(Drain(WriteLongString(json, row.custom_id), json, output));
  json.Key("response").BeginObject().Key("status_code").Int(row.error ? row.error->status : 200);
  json.Key("body");
  if (row.error) {
    RETURN_IF_ERROR(Drain(WriteError(json, *row.error), json, output));
    json.EndObject().Key("error").BeginObject().Key("code").String(CodeOf(*row.error));
    json.Key("message").String(fmt::format("{}: {}", row.location, row.error->message)).EndObject();
  } else {
    for (std::string piece = json.Take(); !piece.empty();) {
      RETURN_IF_ERROR(output.Write(piece));
      ASSIGN_OR_RETURN(piece, attempt->NextPiece());
    }
    json.EndObject().Key("error").Null();
  }
  return output.Write(json.EndObject().Raw("\n").Take());
}

}  // namespace cistern

#include "scheduler/dialects/tool_fields.h"

#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern {
namespace {

using Type = JsonValue::Type;

absl::StatusOr<Fields> FunctionOf(Fields wrapper, FunctionForm form) {
  std::string type = "function";
  wrapper.Read("type", type);
  if (type != "function") wrapper.Update(UnsupportedType(wrapper, type, "function"));
  wrapper.Ignore({"cache_control"});
  const JsonValue function = wrapper.Take("function");
  const bool is_flat = form == FunctionForm::kFlat;
  if (is_flat != function.is(Type::kNull)) {
    wrapper.Update(FieldError(wrapper.PathOf("function"),
                              is_flat ? "is for chats. Here its fields go beside type"
                                      : "is required, and holds the name and the other fields"));
  }
  if (is_flat) return wrapper;
  RETURN_IF_ERROR(wrapper.Finish());
  return wrapper.Inner(function, wrapper.PathOf("function"));
}

// Also finishes `function`.
absl::StatusOr<std::string> TakeName(Fields& function) {
  std::string name;
  function.Read("name", name);
  RETURN_IF_ERROR(function.Finish());
  if (name.empty()) return FieldError(function.PathOf("name"), "is required");
  return name;
}

absl::StatusOr<std::string> ToName(Fields wrapper, FunctionForm form) {
  ASSIGN_OR_RETURN(Fields function, FunctionOf(std::move(wrapper), form));
  return TakeName(function);
}

absl::Status ReadAllowedTools(Fields allowed, FunctionForm form, ToolUse& tool_use) {
  std::string mode = "auto";
  allowed.Read("mode", mode);
  const JsonValue tools = allowed.Take("tools");
  RETURN_IF_ERROR(allowed.Finish());
  if (mode != "auto" && mode != "required") {
    return FieldError(allowed.PathOf("mode"), R"(must be "auto" or "required")");
  }
  tool_use.choice = mode == "auto" ? ToolChoice::kAuto : ToolChoice::kRequired;

  const std::string path = allowed.PathOf("tools");
  if (!tools.is(Type::kArray)) return WrongType(tools, path, "a list");
  if (const size_t count = tools.CountItems(); count == 0 || std::cmp_greater(count, kMaxTools)) {
    return InvalidField(path, "must have from 1 to {} tools", kMaxTools);
  }
  std::vector<std::string>& names = tool_use.allowed_names;
  for (const JsonValue item : tools) {
    Fields wrapper = allowed.Inner(item, fmt::format("{}[{}]", path, names.size()));
    ASSIGN_OR_RETURN(names.emplace_back(), ToName(std::move(wrapper), form));
  }
  return absl::OkStatus();
}

absl::Status ReadChoiceObject(Fields choice, FunctionForm form, ToolUse& tool_use) {
  if (!choice.AllowNeutral({"type"}, {R"("allowed_tools")"})) {
    tool_use.choice = ToolChoice::kNamed;
    ASSIGN_OR_RETURN(tool_use.chosen_name, ToName(std::move(choice), form));
    return absl::OkStatus();
  }
  if (form == FunctionForm::kFlat) return ReadAllowedTools(std::move(choice), form, tool_use);
  const JsonValue allowed = choice.Take("allowed_tools");
  RETURN_IF_ERROR(choice.Finish());
  return ReadAllowedTools(choice.Inner(allowed, choice.PathOf("allowed_tools")), form, tool_use);
}

}  // namespace

absl::StatusOr<Tool> ToTool(Fields& function, std::string_view schema_name) {
  Tool tool{.field = function.PathOf(schema_name)};
  function.Read("description", tool.description);
  function.Read("strict", tool.strict);
  function.AllowNeutral({"defer_loading", "async"}, {"false"});
  function.AllowNeutral({"allowed_callers"}, {R"(["direct"])"});
  const JsonValue parameters = function.Take(schema_name);
  ASSIGN_OR_RETURN(tool.name, TakeName(function));
  if (parameters.is(Type::kNull)) return tool;
  if (!parameters.is(Type::kObject)) return WrongType(parameters, tool.field, "an object");
  tool.parameters = parameters.text();
  return tool;
}

absl::Status ReadTools(Fields& body, ChatBuilder& builder, FunctionForm form) {
  const JsonValue tools = body.Take("tools");
  if (tools.is(Type::kNull)) return absl::OkStatus();
  if (!tools.is(Type::kArray)) return WrongType(tools, "tools", "a list");
  int index = 0;
  for (const JsonValue item : tools) {
    ASSIGN_OR_RETURN(Fields function,
                     FunctionOf(body.Inner(item, fmt::format("tools[{}]", index++)), form));
    ASSIGN_OR_RETURN(Tool tool, ToTool(function, "parameters"));
    RETURN_IF_ERROR(builder.AddTool(std::move(tool)));
  }
  return absl::OkStatus();
}

void ReadToolChoice(Fields& body, ToolUse& tool_use, FunctionForm form) {
  body.Read("parallel_tool_calls", tool_use.parallel);
  body.AllowNeutral({"tool_choice"}, {R"("auto")"});
  if (body.AllowNeutral({"tool_choice"}, {R"("none")"})) tool_use.choice = ToolChoice::kNone;
  // "any" is Mistral's word for it.
  if (body.AllowNeutral({"tool_choice"}, {R"("required")", R"("any")"})) {
    tool_use.choice = ToolChoice::kRequired;
  }
  const JsonValue choice = body.Take("tool_choice");
  if (choice.is(Type::kObject)) {
    body.Update(ReadChoiceObject(body.Inner(choice, "tool_choice"), form, tool_use));
  } else if (!choice.is(Type::kNull)) {
    body.Update(FieldError("tool_choice", R"(must be "auto", "none", "required" or an object)"));
  }
}

}  // namespace cistern

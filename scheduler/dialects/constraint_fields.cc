#include "scheduler/dialects/constraint_fields.h"

#include <string>
#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/typed_objects.h"

namespace cistern {
namespace {

using Kind = Constraint::Kind;
using Type = JsonValue::Type;

absl::Status ReadSchema(JsonValue schema, Constraint& constraint) {
  if (schema.is(Type::kString)) return Convert(schema, constraint.field, constraint.text);
  if (!schema.is(Type::kObject) && !schema.is(Type::kBool)) {
    return WrongType(schema, constraint.field, "a JSON Schema");
  }
  constraint.text = schema.text();
  return absl::OkStatus();
}

// Unset if the value asks for nothing.
absl::StatusOr<std::optional<Constraint>> ToConstraint(JsonValue value, Kind kind,
                                                       const std::string& field) {
  Constraint constraint{.kind = kind, .field = field};
  switch (kind) {
    case Kind::kJsonObject: {
      bool wanted = false;
      RETURN_IF_ERROR(Convert(value, field, wanted));
      if (!wanted) return std::nullopt;
      break;
    }
    case Kind::kJsonSchema:
      RETURN_IF_ERROR(ReadSchema(value, constraint));
      break;
    case Kind::kRegex:
    case Kind::kEbnf:
      RETURN_IF_ERROR(Convert(value, field, constraint.text));
      break;
    case Kind::kChoice:
      if (!value.is(Type::kArray)) return WrongType(value, field, "a list of strings");
      RETURN_IF_ERROR(Convert(value, field, constraint.choices));
      break;
  }
  return constraint;
}

// The schema is always enforced in full, so `strict` changes nothing. The other two are labels.
void ReadNamedSchema(Fields& fields, std::optional<Constraint>& constraint) {
  bool strict = false;
  fields.Read("strict", strict);
  fields.Ignore({"name", "description"});
  ReadConstraint(fields, "schema", Kind::kJsonSchema, constraint);
}

absl::StatusOr<std::optional<Constraint>> ToFormat(Fields format, const std::string& path) {
  std::string type;
  format.Read("type", type);
  std::optional<Constraint> schema;
  ReadNamedSchema(format, schema);
  std::string schema_path = format.PathOf("schema");
  if (const JsonValue object = format.Take("json_schema"); !object.is(Type::kNull)) {
    Fields inner = format.Inner(object, format.PathOf("json_schema"));
    ReadNamedSchema(inner, schema);
    schema_path = inner.PathOf("schema");
    format.Update(inner.Finish());
  }
  if (type != "text" && type != "json_object" && type != "json_schema") {
    format.Update(FieldError(format.PathOf("type"), "must be text, json_object or json_schema"));
  }
  RETURN_IF_ERROR(format.Finish());

  if (type == "text" && schema) return FieldError(schema->field, "needs the type json_schema");
  if (type == "json_schema" && !schema) return FieldError(schema_path, "is required");
  // llama.cpp's clients give a schema with the type json_object.
  if (type == "json_object" && !schema) return Constraint{.kind = Kind::kJsonObject, .field = path};
  return schema;
}

void SetIfAny(Fields& fields, absl::StatusOr<std::optional<Constraint>> wanted,
              std::optional<Constraint>& constraint) {
  fields.Update(wanted.status());
  if (wanted.ok() && *wanted) SetConstraint(fields, **std::move(wanted), constraint);
}

absl::Status ReadStructuredOutputs(Fields& fields, std::optional<Constraint>& constraint) {
  ReadConstraint(fields, "json", Kind::kJsonSchema, constraint);
  ReadConstraint(fields, "json_object", Kind::kJsonObject, constraint);
  ReadConstraint(fields, "regex", Kind::kRegex, constraint);
  ReadConstraint(fields, "choice", Kind::kChoice, constraint);
  ReadConstraint(fields, "grammar", Kind::kEbnf, constraint);
  fields.Refuse({"structural_tag", "whitespace_pattern"}, {"null"});
  fields.Refuse({"disable_any_whitespace", "disable_additional_properties"}, {"false"});
  fields.Ignore({"disable_fallback"});  // There is no other back end to fall back to.
  return absl::OkStatus();
}

}  // namespace

void SetConstraint(Fields& fields, Constraint wanted, std::optional<Constraint>& constraint) {
  if (constraint) {
    fields.Update(InvalidField(wanted.field, "cannot be used with {}: give only one constraint",
                               constraint->field));
  } else {
    constraint = std::move(wanted);
  }
}

void ReadConstraint(Fields& fields, std::string_view name, Kind kind,
                    std::optional<Constraint>& constraint) {
  const JsonValue value = fields.Take(name);
  if (value.is(Type::kNull)) return;
  SetIfAny(fields, ToConstraint(value, kind, fields.PathOf(name)), constraint);
}

void ReadResponseFormat(Fields& fields, std::string_view name,
                        std::optional<Constraint>& constraint) {
  const JsonValue object = fields.Take(name);
  if (object.is(Type::kNull)) return;
  const std::string path = fields.PathOf(name);
  SetIfAny(fields, ToFormat(fields.Inner(object, path), path), constraint);
}

void ReadConstraintFields(Fields& fields, std::optional<Constraint>& constraint) {
  ReadResponseFormat(fields, "response_format", constraint);
  ReadObject(fields, "structured_outputs",
             [&](Fields& outputs) { return ReadStructuredOutputs(outputs, constraint); });

  // vLLM's earlier names.
  ReadConstraint(fields, "guided_json", Kind::kJsonSchema, constraint);
  ReadConstraint(fields, "guided_regex", Kind::kRegex, constraint);
  ReadConstraint(fields, "guided_choice", Kind::kChoice, constraint);
  ReadConstraint(fields, "guided_grammar", Kind::kEbnf, constraint);
  fields.Ignore({"guided_decoding_backend"});

  // SGLang's and llama.cpp's. Their clients send an empty string for none.
  fields.AllowNeutral({"regex", "ebnf", "grammar"}, {R"("")"});
  ReadConstraint(fields, "json_schema", Kind::kJsonSchema, constraint);
  ReadConstraint(fields, "regex", Kind::kRegex, constraint);
  ReadConstraint(fields, "ebnf", Kind::kEbnf, constraint);
  ReadConstraint(fields, "grammar", Kind::kEbnf, constraint);
  fields.Refuse({"structural_tag", "guided_whitespace_pattern"}, {"null"});
}

}  // namespace cistern

#include "grammar/pieces/schema/formats.h"

namespace cistern::pieces {
namespace {

// A host's labels may be no longer than this. It bounds the whole name, which takes fewer states.
constexpr int kMaxHostLength = 63;

std::string Date() {
  const std::string leap_year =
      "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
  return "(?!0000)([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"
         "(0[13578]|1[02])-31)|" +
         leap_year + "-02-29)";
}

std::string Time() {
  const std::string minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
  return minute + ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" + minute + ")";
}

// RFC 3339, appendix A, in which no unit between two others may be skipped.
std::string Duration() {
  const auto units = [](char large, char middle, char small) {
    const std::string number = "[0-9]{1,9}";
    const std::string from_middle = number + middle + "(" + number + small + ")?";
    return "(" + number + large + "(" + from_middle + ")?|" + from_middle + "|" + number + small +
           ")";
  };
  const std::string time = "T" + units('H', 'M', 'S');
  return "P(" + units('Y', 'M', 'D') + "(" + time + ")?|" + time + "|[0-9]{1,9}W)";
}

std::string Ipv4() {
  const std::string byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
  return byte + "(\\." + byte + "){3}";
}

std::string Ipv6() {
  const auto groups = [](int min, int max) {
    return "[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){" + std::to_string(min - 1) + "," +
           std::to_string(max - 1) + "}";
  };
  std::string regex = groups(8, 8) + "|" + groups(7, 7) + "::|::(" + groups(1, 7) + ")?";
  for (int before = 1; before < 7; ++before) {
    regex += "|" + groups(before, before) + "::(" + groups(1, 7 - before) + ")?";
  }
  return regex;
}

std::string Label() { return "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"; }
std::string Host() { return "(" + Label() + "\\.)*(?=[A-Za-z])" + Label(); }
std::string Email() { return "[\\w%+'-]+(\\.[\\w%+'-]+)*@(" + Label() + "\\.)+[A-Za-z]{2,}"; }

// A path, a query and a fragment.
std::string UriTail() {
  const std::string text = "([\\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*";
  return text + "(#" + text + ")?";
}

std::string Uri() {
  const std::string port =
      "[0-5]?[0-9]{1,4}|6([0-4][0-9]{3}|5([0-4][0-9]{2}|5([0-2][0-9]|3[0-5])))";
  const std::string authority = R"(([\w.~-]+(:[\w.~-]+)?@)?[\w.-]+(:()" + port + "))?";
  return "[a-z][a-z0-9+.-]*:(//" + authority + "((?=[/?#])" + UriTail() + ")?|(?=\\w|/[^/]|///)" +
         UriTail() + ")";
}

std::string UriReference() { return Uri() + "|(?!//|[^/?#]*:)" + UriTail(); }
std::string JsonPointer() { return "(/([^~]|~[01])*)?"; }

}  // namespace

std::optional<Format> FindFormat(std::string_view name) {
  if (name == "date") return Format{Date()};
  if (name == "time") return Format{Time()};
  if (name == "date-time") return Format{Date() + "T" + Time()};
  if (name == "duration") return Format{Duration()};
  if (name == "email" || name == "idn-email") return Format{Email()};
  if (name == "hostname" || name == "idn-hostname") return Format{Host(), {.max = kMaxHostLength}};
  if (name == "ipv4") return Format{Ipv4()};
  if (name == "ipv6") return Format{Ipv6()};
  if (name == "uuid") return Format{"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"};
  if (name == "uri" || name == "iri") return Format{Uri()};
  if (name == "uri-reference" || name == "iri-reference") return Format{UriReference()};
  if (name == "uri-template")
    return Format{R"(([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(,\w+)*\})*)"};
  if (name == "json-pointer") return Format{JsonPointer()};
  if (name == "relative-json-pointer") return Format{"(0|[1-9]{1,4})(#|" + JsonPointer() + ")"};
  return std::nullopt;
}

}  // namespace cistern::pieces

#pragma once

#include <functional>
#include <span>
#include <string>

namespace cistern {

// Returns a line for each flag among `words`, which are those that a command did not recognise. For
// one of vLLM's flags, the line says what to use here. Values are never repeated, as one may be a
// key. Empty if no word is a flag.
//
// `has_flag` says whether the command takes a flag, such as "--memory".
std::string ExplainUnknownFlags(std::span<const std::string> words,
                                const std::function<bool(const std::string&)>& has_flag);

}  // namespace cistern

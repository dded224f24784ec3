#pragma once

#include "arguments.h"
#include "text.h"

namespace lockstep::vocoder {

/// Parses a config file: a JSON object keyed by option name. `source` is for messages.
OptionValues parse_config(const std::string& text, const std::string& source);

/// As above. A relative path is taken from the file's folder.
OptionValues read_config(const fs::path& file);

}  // namespace lockstep::vocoder

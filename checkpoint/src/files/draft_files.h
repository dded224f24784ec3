#pragma once

#include "json_formats.h"

namespace lockstep::storage {

/// Writes rank 0's tensor files, once these other ranks have written theirs. Returns all of them.
Digests complete_draft(const std::filesystem::path& draft, const detail::Snapshot& snapshot,
                       const std::vector<int>& ranks,
                       const std::function<void()>& throw_to_give_up);
/// Whether a draft may have a file of that name.
bool is_draft_file(const std::string& name);

}  // namespace lockstep::storage

// These are collective, and mean what Plugin's do.
#pragma once

#include <lockstep/checkpoint/detail/saver.h>

namespace lockstep::detail {

void load(Run& run, Saver& saver, const std::filesystem::path& path, const CallSite& site);
std::optional<std::filesystem::path> resume(Run& run, Saver& saver,
                                            const std::filesystem::path& root,
                                            const CallSite& site);
LoadReport load_weights(Run& run, Saver& saver, const std::filesystem::path& path,
                        const LoadOptions& options, const CallSite& site);

}  // namespace lockstep::detail

#pragma once

// Which file a command makes of which, and what it may replace.

#include "output/console.h"
#include "text.h"

namespace lockstep::vocoder {

struct FileJob {
  fs::path input, out;
};

/// Whether a file is one that this command wrote. Null if that cannot be told.
using IsOurs = bool (*)(const fs::path& file);

struct JobKind {
  /// Which files in a folder are input.
  bool (*wanted)(std::string_view name);
  /// Of the results.
  const char* extension;
  IsOurs is_ours;
};

/// One job for a file. For a folder, one for each wanted file below it, with the same place below
/// `out`. Throws UsageError if there is none, or if one would lose a file.
std::vector<FileJob> plan_jobs(const fs::path& input, const fs::path& out, const JobKind& kind,
                               bool overwrite, Console& console);

/// These throw UsageError if writing would replace an input; and a file that is not ours.
void require_other_file(const fs::path& out, const std::vector<fs::path>& inputs);
void require_replaceable(const std::vector<FileJob>& jobs, IsOurs is_ours, bool overwrite);

/// Names each job that fails, goes on with the others, and at the end throws: UsageError if only
/// inputs were at fault.
void run_jobs(const std::vector<FileJob>& jobs, Console& console,
              const std::function<void(const FileJob&)>& run);

}  // namespace lockstep::vocoder

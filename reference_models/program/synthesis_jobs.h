#pragma once

#include "saved_model.h"
#include "synthesis.h"

// The files of `lockstep-vocoder synthesize`, and what it says about each.

namespace lockstep::vocoder {

struct SynthesisJob {
  fs::path input, out;
};

/// A job for each recording and mel below `input`, with the same place below `out`. Throws
/// UsageError if there is none, or if one would replace an input.
std::vector<SynthesisJob> folder_jobs(const fs::path& input, const fs::path& out, Console& console);

/// Names each job that fails, goes on with the others, and at the end throws: UsageError if only
/// inputs were at fault.
void run_jobs(const SavedModel& saved, const std::vector<SynthesisJob>& jobs,
              const SynthesisOptions& options, Console& console);

}  // namespace lockstep::vocoder

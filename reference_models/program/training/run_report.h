#pragma once

#include "training/replica.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {

/// What a report needs beside the files in the run's folder.
struct RunSummary {
  std::string description, corpus, showcase;
  /// Since this process started, over `timed_steps`.
  StepTimes times;
  int64_t timed_steps = 0;
  /// For each rank, the seconds of those steps that it spent waiting for the others.
  std::vector<double> waits{};
};

void write_run_report(const RunPaths& paths, const Settings& settings, const RunSummary& summary);

}  // namespace lockstep::vocoder

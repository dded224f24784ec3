#pragma once

#include <lockstep/ddp/world.h>

#include "checks.h"
#include "data/corpus.h"
#include "output/chart.h"
#include "settings.h"

namespace lockstep::vocoder {

/// How one side of a comparison trained.
struct Trajectory {
  std::vector<Point> losses, grad_norms;
  double samples_per_second = 0;
};

struct Comparison {
  bool passed = false;

  // The rest is filled on rank 0 only.
  std::string description{};
  /// The other side is Lockstep with shares on one device, and not stock LibTorch.
  bool is_exact = false;
  std::vector<Check> checks{};
  Trajectory lockstep{}, stock{};
  std::vector<Point> loss_scales{}, skips{};
  /// Where Lockstep's steps spent their time, in milliseconds a step.
  std::vector<std::pair<std::string, double>> phases{};
};

/// Collective. Trains on all ranks with the plugin, and on rank 0 with stock LibTorch in fp32, or
/// with shares alone, on the same global batches. `log` gets rank 0's news of each stage.
Comparison compare(const World& world, const Settings& settings, const Corpus& corpus,
                   const Log& log);

/// The table of checks, the speeds and the verdict.
std::string comparison_text(const Comparison& comparison);
void write_comparison_report(const Comparison& comparison, const fs::path& file);
/// Throws UsageError if that would replace anything but such a report.
void require_own_report(const fs::path& file);

}  // namespace lockstep::vocoder

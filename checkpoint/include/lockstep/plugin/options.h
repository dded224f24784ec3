#pragma once

#include <lockstep/training/options.h>

namespace lockstep {

struct LoadOptions {
  /// Loads whatever has the same name and shape on both sides, and reports the rest.
  bool partial = false;
  /// Modules or tensors to pass over on both sides, by name, with the shell's wildcards. A pattern
  /// that matches nothing is an error.
  std::vector<std::string> skip{};
};

/// The tensors that were not loaded, by name.
struct LoadReport {
  /// The model has them, and the file does not.
  std::vector<std::string> missing{};
  /// The other way round.
  std::vector<std::string> unexpected{};
  /// Both have them, with different shapes or kinds of type.
  std::vector<std::string> mismatched{};
  std::vector<std::string> skipped{};
};

struct SaveOptions {
  /// How many of the latest checkpoints stay. 0 keeps all.
  int keep_last = 3;
  /// Rank 0's score for this checkpoint. The one with the lowest stays as the best.
  std::optional<double> metric{};
  /// Returns once there is a copy of the state, whose memory is kept for the next such save, and
  /// writes meanwhile. Where that copy does not fit, it writes first. A failure is thrown on all
  /// ranks by a later step, or by the next call that saves, loads, joins or detaches. Those, and
  /// the destructor, first wait for the write.
  bool background = false;
};

}  // namespace lockstep

#pragma once

#include <lockstep/training/options.h>

namespace lockstep {

/// Gives a tensor's name on the other side. It is the same function on all ranks.
using Rename = std::function<std::string(const std::string&)>;

struct LoadOptions {
  /// Loads whatever has the same name and shape on both sides, and reports the rest.
  bool partial = false;
  /// Modules or tensors to pass over on both sides, by name, with the shell's wildcards. A pattern
  /// that matches nothing is an error.
  std::vector<std::string> skip{};
  /// From the file's names to the model's, which `skip` and the report then use.
  Rename rename{};
};

struct ExportOptions {
  /// For the dense floating-point tensors. A value that it cannot hold is an error.
  std::optional<c10::ScalarType> dtype{};
  /// False leaves out the parameters that now need no gradient, or that no optimizer has.
  bool frozen = true;
  /// From the model's names to the file's. An empty name leaves the tensor out.
  Rename rename{};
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
  /// Puts frozen parameters into a file of their own, which is a hard link to an earlier
  /// checkpoint's for as long as they stay the same. Damage to that file reaches all checkpoints
  /// that share it.
  bool link_frozen = false;
};

}  // namespace lockstep

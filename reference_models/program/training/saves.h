#pragma once

#include <lockstep/plugin/plugin.h>

#include "output/console.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {

/// Saves a run into its folder, whatever that is renamed to meanwhile. All calls that take part in
/// that are collective.
class Saves {
 public:
  /// Only rank 0 has the `folder`. `paths` is kept up to date.
  Saves(Plugin& plugin, const RunFolder* folder, RunPaths& paths, Console& console)
      : plugin_(plugin), folder_(folder), paths_(paths), console_(console) {}

  /// Returns whether the folder has been renamed or deleted since the last call.
  bool follow_folder();
  /// Runs a call of the plugin, and goes on if a save has failed for that reason.
  void guarded(const std::function<void()>& call);
  /// Returns the checkpoint's own name.
  fs::path save(const SaveOptions& options);

  /// The folder has moved since the last save, which may have been lost.
  bool is_owed() const { return is_owed_; }
  /// Saves then make a new one under its last name.
  bool is_folder_gone() const { return is_folder_gone_; }

 private:
  Plugin& plugin_;
  const RunFolder* folder_;
  RunPaths& paths_;
  Console& console_;
  bool is_owed_ = false;
  bool is_folder_gone_ = false;
};

}  // namespace lockstep::vocoder

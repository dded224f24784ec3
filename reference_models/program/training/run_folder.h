#pragma once

#include <cstdio>
#include <memory>
#include <vector>

#include "saved_model.h"
#include "text.h"
#include "training/launch_marks.h"

namespace lockstep::vocoder {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// Where a run keeps what.
struct RunPaths {
  fs::path root;

  fs::path settings() const { return root / "settings.json"; }
  fs::path metrics() const { return root / "metrics.jsonl"; }
  fs::path validation() const { return root / "validation.jsonl"; }
  fs::path held_out() const { return root / "held-out.txt"; }
  fs::path skipped() const { return root / "skipped.txt"; }
  fs::path launches() const { return root / ".launches"; }
  fs::path report() const { return root / "report.html"; }
  fs::path checkpoints() const { return root / kCheckpoints; }
  fs::path tensorboard() const { return root / "tensorboard"; }
  fs::path samples() const { return root / "samples"; }
  fs::path recording() const { return samples() / "recording.wav"; }
  fs::path sample(int64_t step) const;
  /// Where the lines go that are taken out of a log.
  static fs::path dropped(fs::path log) { return log += ".dropped"; }

  /// Whether there is anything to lose.
  bool holds_run() const;
};

enum class StartMode : uint8_t { fresh, resume, overwrite };

/// Keeps other runs out of the folder while it lives. Only rank 0 has one.
class RunFolder {
 public:
  /// Changes nothing that is there. Throws UsageError if the folder cannot be written, is in use,
  /// or holds a run or another file that `mode` would lose.
  RunFolder(RunPaths paths, StartMode mode, const LaunchMarks& marks);
  ~RunFolder();

  /// Whether the run in the folder is this launch's own. It is then resumed, whatever the mode.
  bool is_restart() const { return is_restart_; }

  /// The config of the run to resume; empty if there is none.
  std::string stored_config() const;

  /// Deletes the old run if told to, and stores the settings and the two lists of clips.
  void begin(const std::string& config, const std::vector<std::string>& held_out,
             const std::vector<std::string>& skipped);

  /// A path that leads to the folder whatever its name becomes, for this process.
  fs::path anchor() const;
  /// Its name by now: `last`, unless it has been renamed. Empty if it is gone.
  fs::path present_name(const fs::path& last) const;

 private:
  RunPaths paths_;
  StartMode mode_;
  bool is_new_;
  bool is_restart_ = false;
  std::set<std::string> marks_;
  File folder_{nullptr, std::fclose};
  File lock_{nullptr, std::fclose};
};

}  // namespace lockstep::vocoder

// Checkpoint folders, as docs/contributing/checkpoint-format.md describes them. Failures are
// CheckpointErrors that name the file and the cause.
#pragma once

#include <lockstep/checkpoint/detail/snapshot.h>
#include <lockstep/core/error.h>

#include <filesystem>
#include <optional>
#include <set>

namespace lockstep::detail {

/// The files are not as they were written. Any other failure to read may pass.
struct DamageError : CheckpointError {
  using CheckpointError::CheckpointError;
};

/// The value that marks a rescue checkpoint.
inline constexpr const char* kRescuer = "rescued_by";

/// Which checkpoints are in a run's past. A line is what one plugin saves between two loads.
struct Descent {
  std::string line{};
  /// The lines that it went on from, each with the step at which it left that.
  std::map<std::string, int64_t> earlier{};

  bool includes(const std::string& other, int64_t step) const {
    return other == line || (earlier.contains(other) && step <= earlier.at(other));
  }
};

struct Retention {
  /// How many of the latest checkpoints stay, the new one included. 0 keeps all.
  int keep_last = 3;
  /// The new checkpoint's score. The one with the lowest stays as the best. NaN and infinity count
  /// as none.
  std::optional<double> metric{};
  /// Of the new checkpoint. All that it does not include are abandoned.
  Descent descent{};
  /// Optional. The steps of regular checkpoints that this line has found to be its own. A save that
  /// keeps all does not look at those again.
  std::set<int64_t>* settled = nullptr;
};

using Write = std::function<void(std::string_view bytes)>;
using Fill = std::function<void(const Write&)>;

/// A hidden folder under a root, which is deleted unless it becomes a checkpoint.
class Draft {
 public:
  /// The root's only writer also clears away what interrupted saves have left.
  Draft(const std::filesystem::path& root, int64_t step, bool only_writer = true);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const std::filesystem::path& folder() const { return folder_; }
  /// Writes rank 0's `snapshot`, in which tensors named "model/NAME" go to model.safetensors as
  /// NAME. Waits for the files of these other ranks. `throw_to_give_up` is asked meanwhile, or once
  /// after writing if there are none. Then publishes the folder atomically and durably, replacing
  /// one of that step, and prunes earlier steps.
  std::filesystem::path publish(
      const Snapshot& snapshot, const Retention& retention, const std::vector<int>& ranks = {},
      const std::function<void()>& throw_to_give_up = [] {}) const;

 private:
  std::filesystem::path target_;
  std::filesystem::path folder_;
  int64_t step_;
};

/// The files that a rank writes beside rank 0's, by name. They refer to `snapshot`.
using RankFiles = std::map<std::string, Fill>;
RankFiles files_of_rank(const Snapshot& snapshot, int rank);
/// Tells rank 0 to expect them. Returns false if this rank cannot write to the draft.
bool announce_files(const std::filesystem::path& draft, int rank);
/// Rank 0 hears how this has ended.
void write_files(const std::filesystem::path& draft, int rank, const RankFiles& files);

/// `root/step-NNNNNNNN`
std::filesystem::path checkpoint_path(const std::filesystem::path& root, int64_t step);
/// Whether that past has a checkpoint of that step or a later one.
bool has_reached(const std::filesystem::path& root, int64_t step, const Descent& descent);
/// For a run that goes on from this checkpoint: its Descent::earlier.
std::map<std::string, int64_t> past_of(const std::filesystem::path& one);
/// Makes an absolute path's folders.
void create_durably(const std::filesystem::path& folder);

/// Reads the tensors whose names start with one of `prefixes`, and checks every byte.
StateDict read_checkpoint(const std::filesystem::path& one,
                          const std::vector<std::string>& prefixes = {""});

/// Whether `path` is one checkpoint, sound or damaged, as opposed to a root or anything else.
bool is_checkpoint(const std::filesystem::path& path);

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/run.h>
#include <lockstep/checkpoint/detail/saved_files.h>

namespace lockstep::detail {

/// Rank 0's files, for all ranks. If all of them see those very files, each reads what it needs,
/// and they share the checking. Otherwise rank 0 reads for all. The calls are collective. Those
/// that return a Problem say how the files are damaged, and throw any other failure on all ranks.
class SharedFiles final : public Source {
 public:
  SharedFiles(Run& run, const CallSite& site) : run_(run), site_(site) {}

  /// Also checks all but the parts. `open` gets the same path on every rank.
  Problem open(const std::function<void(SavedFiles&)>& open);
  Problem check_parts();
  /// Run::attempt() for an `action` that calls read().
  Problem reading(const std::string& what, const std::function<void()>& action);
  /// The same, but it throws any failure other than damage.
  Problem finding_damage(const std::function<void()>& action);

  at::Tensor read(const at::Tensor& stored, std::int64_t first, std::int64_t count,
                  bool wanted) override;
  /// Whether each rank reads parts by itself.
  bool reads_own_parts() const { return direct_ && files_->has_parts(); }
  /// On rank 0, for reading alone.
  SavedFiles& files() { return *files_; }

  StateDict state;

 private:
  void share_placeholders();

  Run& run_;
  CallSite site_;
  std::unique_ptr<SavedFiles> files_;
  bool direct_ = true;
  /// Of rank 0's reading for all. It goes on with zeros, since the others wait for each run.
  std::exception_ptr failure_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/locks.h>
#include <lockstep/checkpoint/detail/run.h>
#include <lockstep/plugin/options.h>

#include <atomic>
#include <future>
#include <list>

namespace lockstep::detail {

class Staging;

/// Writes a run's Snapshot, while the loop waits or from a copy in the background. Note [Parts]
/// says who writes what.
class Saver final : public StepHooks {
 public:
  using Path = std::filesystem::path;

  explicit Saver(Run& run);
  ~Saver() override;
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  /// These two are collective, and mean what Plugin's do.
  Path save(const Path& root, const SaveOptions& options, const CallSite& site);
  void wait(const CallSite& site);
  /// On this rank alone: waits for its thread, and keeps any failure for wait().
  void finish_own();
  /// On rank 0. Throws CheckpointError while another run has the root. Only the last few roots stay
  /// claimed, and the one for rescues.
  Claim& claim(const Path& root, bool for_rescues = false);

  void describe(Occasion occasion, Report& report) override;
  void throw_failed_save(const CallSite& site) override { wait(site); }

 private:
  /// What one rank does in one save.
  struct Job {
    Snapshot snapshot{};
    /// The ranks beside 0 that have files, and the draft as this one sees it.
    std::vector<int> writers{};
    Path folder{};
    Retention retention{};
  };

  Problem open_draft(const Path& root, Job& job, const CallSite& site);
  bool all_see_draft(const Path& root, Job& job, const CallSite& site);
  bool stage(const Job& job, const CallSite& site);
  void write(const Job& job) const;
  void write_now(const Job& job, bool is_shared, const CallSite& site);
  Problem hear_outcome(const CallSite& site);

  Run& run_;
  /// On all ranks: they have yet to hear how a background save has ended.
  bool pending_ = false;
  std::unique_ptr<Staging> staging_;
  std::future<void> writing_;
  Problem failure_;
  // On rank 0.
  std::list<Claim> claims_;
  const Claim* rescues_claim_ = nullptr;
  std::unique_ptr<Draft> draft_;
  std::atomic<bool> part_failed_ = false;
};

}  // namespace lockstep::detail

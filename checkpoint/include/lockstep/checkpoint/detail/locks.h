// Locks on files under a root. A process that holds one keeps touching the file, so that one which
// has frozen, or whose host is lost, can be passed over. A file system without locks grants all.
#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/core/scope.h>

#include <chrono>
#include <memory>

namespace lockstep::detail {

class TouchedFile;

/// A run's right to save under a root, until this is destroyed.
class Claim {
 public:
  /// `run` starts the names of its lines.
  Claim(std::filesystem::path root, std::string run);
  ~Claim();
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  /// Before each save. Throws CheckpointError while another run has the root, unless that is a
  /// plugin in this process from which `descent` goes on.
  void renew(const Descent& descent);
  const std::filesystem::path& root() const { return root_; }

  /// For Retention, while the line stays the same.
  std::set<int64_t> settled;

 private:
  std::filesystem::path root_;
  std::string run_;
  std::string line_;
  std::unique_ptr<TouchedFile> file_;
};

/// The run that claimed the root last; empty if none has, or the folder has gone.
std::string last_claimant(const std::filesystem::path& root);

/// Waits until no other rank writes a rescue checkpoint there, and keeps them off until the scope
/// ends. A holder that has frozen is passed over after 1.5 s, and any other after `limit`.
Scope wait_for_turn(const std::filesystem::path& root, std::chrono::duration<double> limit);

/// Text that no other call gives.
std::string unique_mark();

}  // namespace lockstep::detail

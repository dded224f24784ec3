#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>

namespace lockstep::test {

/// Publishes `state` as it is. Unless told otherwise, all such checkpoints are of one line.
inline std::filesystem::path write_checkpoint(const std::filesystem::path& root, int64_t step,
                                              const StateDict& state,
                                              detail::Retention retention = {}) {
  if (retention.descent.line.empty()) retention.descent.line = "tests";
  detail::Snapshot snapshot;
  snapshot.add("", state);
  return detail::Draft(root, step).publish(snapshot, retention);
}

}  // namespace lockstep::test

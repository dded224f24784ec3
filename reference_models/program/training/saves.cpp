#include "training/saves.h"

namespace lockstep::vocoder {

bool Saves::follow_folder() {
  if (is_folder_gone_) return false;
  const World& world = plugin_.world();
  // Rank 0 compares, since another rank's --out may be another path to the same folder.
  const fs::path last = world.broadcast(paths_.root.string());
  const fs::path now =
      world.broadcast(folder_ != nullptr ? folder_->present_name(last).string() : "");
  if (now == last) return false;
  try {
    plugin_.wait_for_save();
  } catch (const CheckpointError&) {
    // It was being written under the old name.
  }
  is_owed_ = true;
  is_folder_gone_ = now.empty();
  if (is_folder_gone_) return true;
  paths_.root = now;
  if (world.is_main()) console_.say("the run's folder is now " + now.string());
  plugin_.rescue_to(paths_.checkpoints());
  return true;
}

void Saves::guarded(const std::function<void()>& call) {
  try {
    call();
  } catch (const CheckpointError&) {
    if (!follow_folder()) throw;
  }
}

fs::path Saves::save(const SaveOptions& options) {
  fs::path saved;
  do {
    is_owed_ = false;
    // By its name, a folder that is renamed just now would be made anew.
    const RunPaths place{folder_ != nullptr && !is_folder_gone_ ? folder_->anchor() : paths_.root};
    guarded([&] { saved = plugin_.save(place.checkpoints(), options); });
  } while (is_owed_);
  return saved.filename();
}

}  // namespace lockstep::vocoder

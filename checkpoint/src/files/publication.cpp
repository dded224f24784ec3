// Note [Publication]
// A checkpoint is written and synced under a temporary name, then renamed. If its step exists, the
// old folder is first renamed to NAME.replaced, which counts as that step for as long as NAME is
// missing. Deleting starts with a rename to a temporary name too. So whatever has a checkpoint's
// name is whole at every moment, with plain renames alone, which NFS also has.
#include <algorithm>
#include <cmath>

#include "draft_files.h"
#include "folders.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

bool name_is_taken(const fs::path& path) {
  return fs::exists(fs::symlink_status(path));
}

// Whether deleting the folder loses nothing but what a save put there.
bool is_wholly_ours(const fs::path& folder) {
  if (!fs::is_directory(fs::symlink_status(folder)) || !intact_manifest(folder)) return false;
  const fs::directory_iterator entries(folder);
  return std::all_of(fs::begin(entries), fs::end(entries), [](const fs::directory_entry& entry) {
    return is_checkpoint_file(entry.path().filename());
  });
}

std::string weights_of(const Manifest& manifest) {
  const Digests& files = manifest.files;
  return files.at(kModelFile).checksum +
         (files.contains(kFrozenFile) ? files.at(kFrozenFile).checksum : "");
}

// What cannot be deleted now is tried again at the next save.
void delete_temporary(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(folder, ignored))) return;
  for (fs::directory_iterator entry(folder, ignored); entry != fs::end(entry);
       entry.increment(ignored)) {
    if (is_draft_file(entry->path().filename())) fs::remove(entry->path(), ignored);
  }
  fs::remove(folder, ignored);
}

void delete_checkpoint(const fs::path& folder) {
  const fs::path temporary = temporary_in(folder.parent_path());
  fs::rename(folder, temporary);
  delete_temporary(temporary);
}

void move_aside(const fs::path& folder, const fs::path& name) {
  const auto kept = [&](int number) { return name.string() + ".kept-" + std::to_string(number); };
  int number = 1;
  while (name_is_taken(kept(number))) ++number;
  fs::rename(folder, kept(number));
}

// Ends a replacement, whether it got as far as the new folder or not. See Note [Publication].
void settle_replacement(const fs::path& replaced) {
  const fs::path current = fs::path(replaced).replace_extension();
  if (!name_is_taken(current)) {
    fs::rename(replaced, current);
  } else if (is_wholly_ours(replaced)) {
    delete_checkpoint(replaced);
  } else {
    move_aside(replaced, current);
  }
}

void clear_interrupted_saves(const fs::path& root) {
  std::vector<fs::path> left;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kTemporaryPrefix) ||
        (name.ends_with(kReplacedSuffix) && step_in_name(name)))
      left.push_back(entry.path());
  }
  for (const fs::path& path : left)
    path.extension() == kReplacedSuffix ? settle_replacement(path) : delete_temporary(path);
}

/// Returns those that are in the new checkpoint's past. Lowest first, so that after a kill the
/// newest that counts is still the one that was saved last.
std::vector<StepFolder> abandon_others(const std::vector<StepFolder>& folders,
                                       const Manifest& fresh, const Descent& descent) {
  std::vector<StepFolder> past;
  for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder) {
    const auto& manifest = folder->manifest;
    const std::string& line = folder->descent.line;
    // A read may have failed for a moment. This one is behind the new one, and so in nobody's way.
    if (line.empty() && folder->step < fresh.step) continue;
    if ((!line.empty() && descent.includes(line, folder->step)) ||
        (manifest && format_manifest(*manifest) == format_manifest(fresh))) {
      if (folder->step < fresh.step) past.push_back(*folder);
    } else if (fs::is_symlink(folder->path)) {
      move_aside(folder->path, folder->path);
    } else {
      write_text(folder->path / kAbandonedFile, "");
      sync_path(folder->path);
    }
  }
  std::ranges::reverse(past);
  return past;
}

// `line` starts with the new checkpoint. One whose manifest cannot be read now may be the best, and
// stays. Earlier rescue checkpoints go.
void prune(const std::vector<StepFolder>& line, const Retention& retention) {
  const auto best = lowest_metric_among(line);
  int kept = 0;
  for (const StepFolder& folder : line) {
    if (&folder == line.data() ||
        (!folder.is_rescue() && (retention.keep_last == 0 || kept < retention.keep_last))) {
      kept += folder.complete ? 1 : 0;
      if (retention.settled != nullptr && !folder.is_rescue())
        retention.settled->insert(folder.step);
    } else if (folder.manifest && folder.path != best && is_wholly_ours(folder.path)) {
      delete_checkpoint(folder.path);
    }
  }
}

}  // namespace

void create_durably(const fs::path& folder) {
  if (fs::exists(folder)) return;
  create_durably(folder.parent_path());
  fs::create_directory(folder);
  sync_path(folder.parent_path());
}

fs::path checkpoint_path(const fs::path& root, int64_t step) {
  return root / step_folder_name(step);
}

Draft::Draft(const fs::path& root, int64_t step, bool only_writer)
    : target_(checkpoint_path(root, step)), folder_(temporary_in(root)), step_(step) {
  naming_file("write", target_, [&] {
    create_durably(fs::absolute(root));
    if (only_writer) clear_interrupted_saves(root);
    fs::create_directory(folder_);
    if (!intact_manifest(target_)) return;
    copy_access(target_, folder_);
    fs::permissions(folder_, fs::perms::owner_all, fs::perm_options::add);
  });
}

Draft::~Draft() {
  delete_temporary(folder_);
}

fs::path Draft::publish(const Snapshot& snapshot, const Retention& retention,
                        const std::vector<int>& ranks,
                        const std::function<void()>& throw_to_give_up) const {
  const fs::path root = target_.parent_path();
  std::vector<StepFolder> line;
  naming_file("write", target_, [&] {
    Manifest manifest{step_, retention.metric, snapshot.values,
                      complete_draft(folder_, snapshot, ranks, throw_to_give_up)};
    if (manifest.metric && !std::isfinite(*manifest.metric)) manifest.metric.reset();
    const auto before = intact_manifest(target_);
    // Saving the same weights again, as at the end of a run, must not cost them their score.
    if (!manifest.metric && before && weights_of(*before) == weights_of(manifest))
      manifest.metric = before->metric;
    write_text(folder_ / kDescentFile, format_descent(retention.descent));
    write_text(folder_ / kManifestFile, format_manifest(manifest));
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
      const fs::path old = target_ / entry.path().filename();
      if (before) copy_access(fs::exists(old) ? old : target_ / kStateFile, entry.path());
    }
    sync_path(folder_);

    if (ranks.empty()) throw_to_give_up();
    const bool skips = retention.keep_last == 0 && retention.settled != nullptr;
    const std::set<int64_t> none;
    line = abandon_others(step_folders(root, skips ? *retention.settled : none), manifest,
                          retention.descent);
    const fs::path replaced = target_.string() + std::string(kReplacedSuffix);
    if (name_is_taken(target_)) fs::rename(target_, replaced);
    fs::rename(folder_, target_);
    sync_path(root);
    // Other weights with a score of their own may be the best, unless these are better.
    if (before && before->metric && manifest.metric.value_or(INFINITY) > *before->metric &&
        weights_of(*before) != weights_of(manifest) && name_is_taken(replaced))
      move_aside(replaced, target_);
    if (name_is_taken(replaced)) settle_replacement(replaced);
    line.insert(line.begin(), {step_, target_, manifest, true});
  });
  naming_file("delete old checkpoints after saving", target_, [&] { prune(line, retention); });
  return target_;
}

}  // namespace lockstep::detail

// Note [Publication]
// A checkpoint is written and synced under a temporary name, then renamed. If its step exists, the
// old folder is first renamed to NAME.replaced, which counts as that step for as long as NAME is
// missing. Deleting starts with a rename to a temporary name too. So whatever has a checkpoint's
// name is whole at every moment, with plain renames alone, which NFS also has.
#include <algorithm>
#include <cmath>

#include "folders.h"
#include "tensor_file.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

bool name_is_taken(const fs::path& path) {
  return fs::exists(fs::symlink_status(path));
}

// Whether deleting the folder loses nothing but what write_checkpoint put there.
bool is_wholly_ours(const fs::path& folder) {
  if (!fs::is_directory(fs::symlink_status(folder)) || !intact_manifest(folder)) return false;
  const fs::directory_iterator entries(folder);
  return std::all_of(fs::begin(entries), fs::end(entries), [](const fs::directory_entry& entry) {
    const fs::path name = entry.path().filename();
    return name == kManifestFile || name == kModelFile || name == kStateFile;
  });
}

// What cannot be deleted now is tried again at the next save.
void delete_temporary(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(folder, ignored))) return;
  for (const char* name : {kManifestFile, kModelFile, kStateFile}) {
    fs::remove(folder / name, ignored);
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
  const std::vector<fs::path> entries(fs::directory_iterator{root}, fs::directory_iterator{});
  for (const fs::path& path : entries) {
    const std::string name = path.filename().string();
    if (name.starts_with(kTemporaryPrefix)) delete_temporary(path);
    if (name.ends_with(kReplacedSuffix) && step_in_name(name)) settle_replacement(path);
  }
}

void fill_folder(const fs::path& folder, const StateDict& state, const Fill& fill,
                 Manifest& manifest, const std::optional<Manifest>& predecessor) {
  // Hugging Face's loaders ask for this entry.
  StateDict model{.values = {{"format", "pt"}}};
  StateDict rest;
  const auto in_model = [](const std::string& name) {
    return name.starts_with(kModelTensorPrefix);
  };
  const auto own_name = [&](const std::string& name) {
    return in_model(name) ? name.substr(kModelTensorPrefix.size()) : name;
  };
  for (const auto& [name, tensor] : state.tensors) {
    (in_model(name) ? model : rest).tensors.emplace(own_name(name), tensor);
  }
  TensorWriter model_file(folder / kModelFile, model);
  TensorWriter state_file(folder / kStateFile, rest);
  if (fill) {
    fill([&](const std::string& name, const at::Tensor& tensor) {
      (in_model(name) ? model_file : state_file).put(own_name(name), tensor);
    });
  }
  manifest.model = model_file.finish();
  manifest.state = state_file.finish();
  // Saving the same weights again, as at the end of a run, must not cost them their score.
  if (!manifest.metric && predecessor && predecessor->model.checksum == manifest.model.checksum) {
    manifest.metric = predecessor->metric;
  }
  const std::string text = format_manifest(manifest);
  File file(folder / kManifestFile, File::Mode::Create);
  file.write(text.data(), text.size());
  file.sync_and_close();
  sync_path(folder);
}

bool is_in_history(const StepFolder& folder, int64_t step, const Retention& retention) {
  return folder.step <= retention.follows.value_or(step) ||
         (!retention.run.empty() && folder.rescuer() == retention.run);
}

// Lowest first, so that after a kill the newest that counts is still the one that was saved last.
void abandon_others(const fs::path& root, const Manifest& fresh, const Retention& retention) {
  const std::vector<StepFolder> folders = step_folders(root);
  for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder) {
    const auto& manifest = folder->manifest;
    const bool repeated = manifest && format_manifest(*manifest) == format_manifest(fresh);
    if (repeated || is_in_history(*folder, fresh.step, retention)) continue;
    if (fs::is_symlink(folder->path)) {
      move_aside(folder->path, folder->path);
    } else {
      File(folder->path / kAbandonedFile, File::Mode::Create).sync_and_close();
      sync_path(folder->path);
    }
  }
}

// One whose manifest cannot be read now may be the best, and stays. Earlier rescue checkpoints go.
void prune_checkpoints(const fs::path& root, int64_t step, int keep_last) {
  const std::vector<StepFolder> folders = step_folders(root);
  const auto best = lowest_metric_among(folders);
  int kept = 1;
  for (const StepFolder& folder : folders) {
    if (folder.step >= step) continue;
    if (folder.rescuer().empty() && (keep_last == 0 || kept < keep_last)) {
      kept += folder.complete ? 1 : 0;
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

bool has_reached(const fs::path& root, int64_t step, const Retention& retention) {
  return naming_file("list", root, [&] {
    return std::ranges::any_of(step_folders(root), [&](const StepFolder& folder) {
      return folder.step >= step && folder.complete && is_in_history(folder, step, retention);
    });
  });
}

fs::path checkpoint_path(const fs::path& root, int64_t step) {
  return root / step_folder_name(step);
}

fs::path write_checkpoint(const fs::path& root, int64_t step, const StateDict& state,
                          const Retention& retention, const Fill& fill) {
  if (root.empty()) throw UsageError("the checkpoint folder's name is empty");
  if (step < 0) throw UsageError("a checkpoint's step cannot be " + std::to_string(step));
  if (retention.keep_last < 0) {
    throw UsageError("keep_last is " + std::to_string(retention.keep_last) +
                     "; give the number of checkpoints to keep, or 0 for all");
  }
  Manifest manifest{step, retention.metric, state.values, {}, {}};
  if (manifest.metric && !std::isfinite(*manifest.metric)) manifest.metric.reset();

  fs::path folder = checkpoint_path(root, step);
  naming_file("write", folder, [&] {
    create_durably(fs::absolute(root));
    // Rank 0 may be alive and in the middle of a save.
    if (!state.values.contains(kRescuer)) clear_interrupted_saves(root);
    const fs::path temporary = temporary_in(root);
    const fs::path replaced = folder.string() + std::string(kReplacedSuffix);
    try {
      fs::create_directory(temporary);
      fill_folder(temporary, state, fill, manifest, intact_manifest(folder));
      abandon_others(root, manifest, retention);
      if (name_is_taken(folder)) fs::rename(folder, replaced);
      fs::rename(temporary, folder);
    } catch (...) {
      delete_temporary(temporary);
      throw;
    }
    sync_path(root);
    if (name_is_taken(replaced)) settle_replacement(replaced);
  });
  naming_file("delete old checkpoints after saving", folder,
              [&] { prune_checkpoints(root, step, retention.keep_last); });
  return folder;
}

}  // namespace lockstep::detail

// Note [Publication]
// A checkpoint is written and synced under a temporary name, then renamed. If its step exists, the
// old folder is first renamed to NAME.replaced, which counts as that step for as long as NAME is
// missing. Deleting starts with a rename to a temporary name too. So whatever has a checkpoint's
// name is whole at every moment, with plain renames alone, which NFS also has.
#include <lockstep/plugin/detail/checkpoint_files.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "json_formats.h"
#include "tensor_file.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using storage::Fault;
using storage::File;
using storage::kManifestFile;
using storage::kModelFile;
using storage::kStateFile;
using storage::Manifest;
using storage::naming_file;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kReplacedSuffix = ".replaced";
constexpr std::string_view kModelTensorPrefix = "model/";

std::string step_folder_name(int64_t step) {
  const std::string digits = std::to_string(step);
  return std::string(kStepPrefix) + std::string(8 - std::min<size_t>(digits.size(), 8), '0') +
         digits;
}

std::optional<int64_t> step_in_name(std::string_view name) {
  if (name.ends_with(kReplacedSuffix)) name.remove_suffix(kReplacedSuffix.size());
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  int64_t step = -1;
  std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  if (step < 0 || name != step_folder_name(step)) return std::nullopt;
  return step;
}

bool name_is_taken(const fs::path& path) {
  return fs::exists(fs::symlink_status(path));
}

struct StepFolder {
  int64_t step;
  fs::path path;
};

// Highest step first.
std::vector<StepFolder> step_folders(const fs::path& root) {
  std::vector<StepFolder> folders;
  if (!fs::exists(root)) return folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    const auto step = step_in_name(entry.path().filename().string());
    if (!step || !entry.is_directory()) continue;
    if (entry.path().extension() == kReplacedSuffix && fs::exists(root / entry.path().stem())) {
      continue;
    }
    folders.push_back({*step, entry.path()});
  }
  std::sort(folders.begin(), folders.end(),
            [](const StepFolder& a, const StepFolder& b) { return a.step > b.step; });
  return folders;
}

Manifest read_manifest(const fs::path& folder) {
  return naming_file("read", folder / kManifestFile, [&] {
    File file(folder / kManifestFile, File::Mode::Read);
    if (file.size() > storage::kMaxJsonBytes) throw Fault("it is over the limit of 64 MiB");
    std::string text(file.size(), '\0');
    file.read(text.data(), text.size());
    return storage::parse_manifest(text);
  });
}

std::optional<Manifest> intact_manifest(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

// As much as can be told without reading the tensors.
std::optional<Manifest> manifest_if_complete(const fs::path& folder) {
  auto manifest = intact_manifest(folder);
  std::error_code missing;
  if (!manifest || fs::file_size(folder / kModelFile, missing) != manifest->model.bytes ||
      fs::file_size(folder / kStateFile, missing) != manifest->state.bytes) {
    return std::nullopt;
  }
  return manifest;
}

std::optional<fs::path> lowest_metric_among(const std::vector<StepFolder>& folders) {
  std::optional<fs::path> best;
  double lowest = INFINITY;
  for (const StepFolder& folder : folders) {
    const auto manifest = manifest_if_complete(folder.path);
    if (manifest && manifest->metric && *manifest->metric < lowest) {
      lowest = *manifest->metric;
      best = folder.path;
    }
  }
  return best;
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
  const fs::path temporary = detail::temporary_in(folder.parent_path());
  fs::rename(folder, temporary);
  delete_temporary(temporary);
}

// Ends a replacement, whether it got as far as the new folder or not. See Note [Publication].
void settle_replacement(const fs::path& replaced) {
  const fs::path current = fs::path(replaced).replace_extension();
  if (!name_is_taken(current)) {
    fs::rename(replaced, current);
  } else if (is_wholly_ours(replaced)) {
    delete_checkpoint(replaced);
  } else {
    const auto kept = [&](int number) {
      return current.string() + ".kept-" + std::to_string(number);
    };
    int number = 1;
    while (name_is_taken(kept(number))) ++number;
    fs::rename(replaced, kept(number));
  }
}

void clear_interrupted_saves(const fs::path& root) {
  const std::vector<fs::path> entries(fs::directory_iterator{root}, fs::directory_iterator{});
  for (const fs::path& path : entries) {
    const std::string name = path.filename().string();
    if (name.starts_with(detail::kTemporaryPrefix)) delete_temporary(path);
    if (name.ends_with(kReplacedSuffix) && step_in_name(name)) settle_replacement(path);
  }
}

void create_durably(const fs::path& folder) {
  if (fs::exists(folder)) return;
  create_durably(folder.parent_path());
  fs::create_directory(folder);
  detail::sync_path(folder.parent_path());
}

storage::Digest write_part(const fs::path& path, const StateDict& part) {
  File file(path, File::Mode::Create);
  storage::write_tensors(file, part);
  return file.digest();
}

StateDict read_part(const fs::path& path, const storage::Digest& expected) {
  return naming_file("read", path, [&] {
    File file(path, File::Mode::Read);
    if (file.size() != expected.bytes) {
      throw Fault(std::string(file.size() < expected.bytes ? "it is truncated" : "it was altered") +
                  ": it has " + std::to_string(file.size()) + " bytes, and was written with " +
                  std::to_string(expected.bytes));
    }
    StateDict part = storage::read_tensors(file);
    if (file.digest().checksum != expected.checksum) {
      throw Fault("its checksum does not match: it was altered after it was written");
    }
    return part;
  });
}

void fill_folder(const fs::path& folder, const StateDict& state, Manifest manifest,
                 const std::optional<Manifest>& predecessor) {
  // Hugging Face's loaders ask for this entry.
  StateDict model{.values = {{"format", "pt"}}};
  StateDict rest;
  for (const auto& [name, tensor] : state.tensors) {
    if (name.starts_with(kModelTensorPrefix)) {
      model.tensors.emplace(name.substr(kModelTensorPrefix.size()), tensor);
    } else {
      rest.tensors.emplace(name, tensor);
    }
  }
  manifest.model = write_part(folder / kModelFile, model);
  manifest.state = write_part(folder / kStateFile, rest);
  // Saving the same weights again, as at the end of a run, must not cost them their score.
  if (!manifest.metric && predecessor && predecessor->model.checksum == manifest.model.checksum) {
    manifest.metric = predecessor->metric;
  }
  const std::string text = storage::format_manifest(manifest);
  File file(folder / kManifestFile, File::Mode::Create);
  file.write(text.data(), text.size());
  file.sync_and_close();
  detail::sync_path(folder);
}

// Later steps belong to a future that was abandoned. They neither count nor are deleted until the
// run passes them.
void prune_checkpoints(const fs::path& root, int64_t step, int keep_last) {
  std::vector<StepFolder> folders = step_folders(root);
  std::erase_if(folders, [&](const StepFolder& folder) { return folder.step > step; });
  const auto best = lowest_metric_among(folders);
  int kept = 0;
  for (const StepFolder& folder : folders) {
    if (kept < keep_last) {
      kept += manifest_if_complete(folder.path) ? 1 : 0;
    } else if (folder.path != best && is_wholly_ours(folder.path)) {
      delete_checkpoint(folder.path);
    }
  }
}

}  // namespace

fs::path write_checkpoint(const fs::path& root, int64_t step, const StateDict& state,
                          const Retention& retention) {
  if (root.empty()) throw UsageError("the checkpoint folder's name is empty");
  if (step < 0) throw UsageError("a checkpoint's step cannot be " + std::to_string(step));
  if (retention.keep_last < 0) {
    throw UsageError("keep_last is " + std::to_string(retention.keep_last) +
                     "; give the number of checkpoints to keep, or 0 for all");
  }
  Manifest manifest{step, retention.metric, state.values, {}, {}};
  if (manifest.metric && !std::isfinite(*manifest.metric)) manifest.metric.reset();

  fs::path folder = root / step_folder_name(step);
  naming_file("write", folder, [&] {
    create_durably(fs::absolute(root));
    clear_interrupted_saves(root);
    const fs::path temporary = detail::temporary_in(root);
    const fs::path replaced = folder.string() + std::string(kReplacedSuffix);
    try {
      fs::create_directory(temporary);
      fill_folder(temporary, state, manifest, intact_manifest(folder));
      if (name_is_taken(folder)) fs::rename(folder, replaced);
      fs::rename(temporary, folder);
    } catch (...) {
      delete_temporary(temporary);
      throw;
    }
    detail::sync_path(root);
    if (name_is_taken(replaced)) settle_replacement(replaced);
  });
  if (retention.keep_last > 0) {
    naming_file("delete old checkpoints after saving", folder,
                [&] { prune_checkpoints(root, step, retention.keep_last); });
  }
  return folder;
}

Checkpoint read_checkpoint(const fs::path& one) {
  Manifest manifest = read_manifest(one);
  StateDict state = read_part(one / kStateFile, manifest.state);
  for (auto& [name, tensor] : read_part(one / kModelFile, manifest.model).tensors) {
    state.tensors[std::string(kModelTensorPrefix) + name] = std::move(tensor);
  }
  state.values = std::move(manifest.values);
  return {one, manifest.step, manifest.metric, std::move(state)};
}

std::vector<fs::path> list_checkpoints(const fs::path& root) {
  return naming_file("list", root, [&] {
    std::vector<fs::path> paths;
    for (const StepFolder& folder : step_folders(root)) paths.push_back(folder.path);
    return paths;
  });
}

std::optional<fs::path> best_checkpoint(const fs::path& root) {
  return naming_file("list", root, [&] { return lowest_metric_among(step_folders(root)); });
}

bool is_checkpoint(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return false;
  // A root may hold exported weights, or another program's manifest, so neither decides alone.
  return step_in_name(fs::canonical(path, error).filename().string()) ||
         fs::exists(path / kStateFile, error) || intact_manifest(path);
}

}  // namespace lockstep::detail

// A model's weights alone: in one file, or in the shards that an index names.

#include <lockstep/plugin/safetensors.h>

#include "open_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

bool is_index(const fs::path& path) {
  return path.filename().string().ends_with(".safetensors.index.json");
}

/// Hugging Face's loader has the same preference.
fs::path model_in(const fs::path& folder) {
  if (fs::exists(folder / kModelFile)) return folder / kModelFile;
  std::vector<fs::path> indices;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (is_index(entry.path())) indices.push_back(entry.path());
  }
  if (indices.size() > 1)
    throw Fault("it has several files named *.safetensors.index.json; give the path of one");
  if (!indices.empty()) return indices[0];
  if (fs::exists(folder / "pytorch_model.bin"))
    throw Fault(std::string("it has its weights only in pytorch_model.bin. ") + kHowToConvert);
  throw Fault(
      "this directory holds no checkpoint, model.safetensors or *.safetensors.index.json; give one "
      "that does, or a safetensors file");
}

}  // namespace

void detail::SavedFiles::open_shards(const fs::path& index) {
  std::map<std::string, std::set<std::string>> names_in;
  for (const auto& [name, shard] : parse_index(read_text(index))) names_in[shard].insert(name);
  for (auto& [shard, names] : names_in) {
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        !fs::is_regular_file(index.parent_path() / shard)) {
      throw Fault("its shard " + in_quotes(shard) +
                  " is no file beside it; download the whole folder");
    }
    File& file = open(index.parent_path() / shard);
    state.values.merge(file.header.values);
    for (const TensorEntry& entry : file.header.tensors) {
      if (names.erase(entry.name) > 0) add_whole(file, "", entry);
    }
    if (names.empty()) continue;
    throw Fault("its shard " + in_quotes(shard) + " has no " + in_quotes(*names.begin()) +
                "; the files are of different versions, so download them again");
  }
}

void detail::SavedFiles::open_model(const fs::path& path) {
  const fs::path found =
      naming_file("read", path, [&] { return fs::is_directory(path) ? model_in(path) : path; });
  if (is_index(found)) return naming_file("read", found, [&] { open_shards(found); });
  File& file = open(found);
  state.values = file.header.values;
  for (const TensorEntry& entry : file.header.tensors) add_whole(file, "", entry);
}

StateDict read_safetensors(const fs::path& path) {
  detail::SavedFiles files;
  files.open_model(path);
  return files.read_all();
}

void write_safetensors(const fs::path& path, const StateDict& state) {
  naming_file("write", path, [&] {
    if (is_in_checkpoint(path)) {
      throw Fault("it is a part of a checkpoint, which would no longer load; choose another name");
    }
    std::vector<Output> outputs;
    detail::Snapshot snapshot;
    try {
      snapshot.add("", state);
    } catch (const CheckpointError& error) {
      throw Fault(error.what());
    }
    for (const auto& item : snapshot.items) outputs.push_back(whole_output(snapshot, item));
    const detail::FileReplacement replacement(path);
    write_file(
        replacement.draft(),
        [&](const Write& write) { write_tensors(outputs, state.values, write); }, false);
    replacement.commit();
  });
}

}  // namespace lockstep

// Which files hold a model's tensors: one, or the shards that an index names.

#include <lockstep/plugin/safetensors.h>

#include "json_formats.h"
#include "tensor_file.h"

namespace lockstep::storage {
namespace {

namespace fs = std::filesystem;

bool is_index(const fs::path& path) {
  return path.filename().string().ends_with(".safetensors.index.json");
}

StateDict read_one_file(const fs::path& path) {
  return naming_file("read", path, [&] {
    File file(path, File::Mode::Read);
    return read_tensors(file);
  });
}

StateDict read_shards(const fs::path& index) {
  File file(index, File::Mode::Read);
  if (file.size() > kMaxJsonBytes) throw Fault("it is over the limit of 64 MiB");
  std::string text(file.size(), '\0');
  file.read(text.data(), text.size());

  std::map<std::string, std::vector<std::string>> names_in;
  for (const auto& [name, shard] : parse_index(text)) names_in[shard].push_back(name);
  // Before any is read, since that may take minutes.
  for (const auto& [shard, names] : names_in) {
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        !fs::is_regular_file(index.parent_path() / shard)) {
      throw Fault("its shard " + in_quotes(shard) +
                  " is no file beside it; download the whole folder");
    }
  }
  StateDict state;
  for (const auto& [shard, names] : names_in) {
    StateDict part = read_one_file(index.parent_path() / shard);
    state.values.merge(part.values);
    for (const std::string& name : names) {
      if (state.tensors.insert(part.tensors.extract(name)).inserted) continue;
      throw Fault("its shard " + in_quotes(shard) + " has no " + in_quotes(name) +
                  "; the files are of different versions, so download them again");
    }
  }
  return state;
}

fs::path model_in(const fs::path& folder) {
  std::vector<fs::path> indices;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (is_index(entry.path())) indices.push_back(entry.path());
  }
  if (indices.size() > 1)
    throw Fault("it has several files named *.safetensors.index.json; give the path of one");
  if (!indices.empty()) return indices[0];
  if (fs::exists(folder / kModelFile)) return folder / kModelFile;
  throw Fault(
      "this directory holds no checkpoint, model.safetensors or *.safetensors.index.json; give one "
      "that does, or a safetensors file");
}

}  // namespace
}  // namespace lockstep::storage

namespace lockstep {

StateDict read_safetensors(const std::filesystem::path& path) {
  using namespace storage;
  const fs::path file =
      naming_file("read", path, [&] { return fs::is_directory(path) ? model_in(path) : path; });
  return is_index(file) ? naming_file("read", file, [&] { return read_shards(file); })
                        : read_one_file(file);
}

}  // namespace lockstep

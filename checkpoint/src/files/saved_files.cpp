#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <lockstep/core/detail/prefixes.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <numeric>

#include "open_file.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

at::Tensor placeholder_for(const std::string& name, const SplitTensor& split) {
  std::vector<int64_t> dimensions(std::min(split.shape.size(), kMaxDimensions));
  std::iota(dimensions.begin(), dimensions.end(), 0);
  if (split.shape.size() > kMaxDimensions || !std::ranges::is_permutation(split.order, dimensions))
    throw Fault("the dimensions of tensor " + in_quotes(name) + " are malformed");
  bytes_of({name, split.dtype, split.shape});
  return at::empty_permuted(split.shape, split.order,
                            at::dtype(dtype_named(split.dtype, name)).device(c10::kMeta));
}

}  // namespace

SavedFiles::SavedFiles() = default;
SavedFiles::~SavedFiles() = default;

SavedFiles::File& SavedFiles::open(const fs::path& path) {
  return *reading(path, [&] {
    File& file = files_.emplace_back(path);
    file.header = read_header(file.input);
    return &file;
  });
}

SavedFiles::Stored& SavedFiles::add(const std::string& name, const at::Tensor& placeholder) {
  state.tensors[name] = placeholder;
  return stored_[placeholder.storage().unsafeGetStorageImpl()] = {name, placeholder};
}

void SavedFiles::add_whole(File& file, const std::string& prefix, const TensorEntry& entry) {
  const at::Tensor placeholder(
      at::detail::empty_meta(entry.shape, dtype_named(entry.dtype, entry.name)));
  add(prefix + entry.name, placeholder).pieces = {{&file, entry.begin, 0, placeholder.numel()}};
}

void SavedFiles::open_checkpoint(const fs::path& one) {
  Manifest manifest = read_manifest(one);
  state.values = std::move(manifest.values);
  std::map<std::string, std::string> split;
  std::vector<fs::path> parts;
  for (const auto& [name, digest] : manifest.files) {
    reading(one / name, [&, path = one / name, bytes = digest.bytes] {
      const uint64_t size = InputFile(path).size();
      if (size == bytes) return;
      throw Fault(c10::str(size < bytes ? "it is truncated" : "it was altered", ": it has ", size,
                           " bytes, and was written with ", bytes));
    });
    if (rank_in_name(kPart, name)) {
      parts.push_back(one / name);
      continue;
    }
    File& file = open(one / name);
    const auto rank = rank_in_name(kOwn, name);
    const std::string prefix = rank ? own_prefix(*rank) : name == kModelFile ? "model/" : "";
    for (const TensorEntry& entry : file.header.tensors) add_whole(file, prefix, entry);
    if (rank) insert_under(state, prefix, {.values = file.header.values});
    if (name == kStateFile) split = file.header.values;
  }
  reading(one / kStateFile, [&] { open_parts(split, parts); });
  for (File& file : files_) file.digest = manifest.files.at(file.path.filename());
}

void SavedFiles::open_parts(const std::map<std::string, std::string>& split,
                            const std::vector<fs::path>& parts) {
  std::map<std::string, Stored*> known;
  for (const auto& [name, text] : split)
    known[name] = &add(name, placeholder_for(name, parse_split(text)));
  for (const fs::path& path : parts) {
    File& file = open(path);
    file.part = rank_in_name(kPart, path.filename().string());
    for (const TensorEntry& entry : file.header.tensors) {
      const std::size_t mark = entry.name.rfind('@');
      const auto found = known.find(entry.name.substr(0, mark));
      int64_t first = -1;
      std::from_chars(&entry.name[mark + 1], entry.name.data() + entry.name.size(), first);
      if (found == known.end() || entry.shape.size() != 1 ||
          entry.dtype != name_of(found->second->placeholder.scalar_type(), entry.name)) {
        throw DamageError("cannot read " + path.string() + ": " + in_quotes(entry.name) +
                          " is no piece of this checkpoint");
      }
      found->second->pieces.push_back({&file, entry.begin, first, entry.shape[0]});
    }
  }
  for (const auto& [name, stored] : known) {
    std::ranges::sort(stored->pieces, {}, &Piece::first);
    int64_t end = 0;
    for (const Piece& piece : stored->pieces)
      end = piece.first == end && end >= 0 ? end + piece.count : -1;
    if (end != stored->placeholder.numel())
      throw Fault("the pieces of tensor " + in_quotes(name) +
                  " in the parts do not fill it exactly");
  }
}

at::Tensor SavedFiles::read(const at::Tensor& stored, int64_t first, int64_t count, bool wanted) {
  if (!wanted) return {};
  if (!stored.is_meta()) return Source::read(stored, first, count, wanted);
  const Stored& all = stored_.at(stored.storage().unsafeGetStorageImpl());
  at::Tensor run = at::empty({count}, stored.scalar_type());
  const int64_t width = run.element_size();
  auto piece = std::ranges::upper_bound(all.pieces, first, {}, &Piece::first);
  for (int64_t done = 0; done < count; ++piece) {
    const Piece& from = *std::prev(piece);
    const int64_t skipped = first + done - from.first;
    const int64_t taken = std::min(count - done, from.count - skipped);
    const std::span bytes(static_cast<uint8_t*>(run.data_ptr()) + done * width, taken * width);
    reading(from.file->path, [&] {
      from.file->input.read(from.offset + skipped * width, bytes.data(), bytes.size());
      if (run.scalar_type() == at::kBool &&
          std::ranges::any_of(bytes, [](uint8_t byte) { return byte > 1; }))
        throw Fault("tensor " + in_quotes(all.name) + " holds a boolean that is neither 0 nor 1");
    });
    done += taken;
  }
  return run;
}

StateDict SavedFiles::read_all(const std::vector<std::string>& prefixes) {
  StateDict chosen;
  for (const std::string& prefix : prefixes)
    insert_under(chosen, prefix, with_prefix(state, prefix));
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : chosen.tensors) bytes += tensor.nbytes();
  const auto too_large = [&] {
    return CheckpointError(c10::str("cannot read ", files_.front().path.string(), ": it takes ",
                                    (bytes >> 20) + 1,
                                    " MiB, which is more memory than this process can get; use a "
                                    "machine with more, or raise the process's limit"));
  };
  // Linux grants each tensor that fits by itself, and kills the process once they are filled.
  if (struct sysinfo machine{};
      ::sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    throw too_large();
  }
  try {
    fetch(chosen, [](const std::string&) { return true; });
  } catch (const c10::Error&) {
    throw too_large();
  }
  return chosen;
}

std::string SavedFiles::identity() const {
  std::string all;
  for (const File& file : files_) all += file.input.identity() + '\n';
  return checksum_of(all);
}

bool SavedFiles::has_parts() const {
  return std::ranges::any_of(files_, [](const File& file) { return file.part.has_value(); });
}

void SavedFiles::check_wholes(int rank, int ranks) {
  // So that small files do not all fall to one rank.
  int share = rank;
  for (File& file : files_) {
    if (file.part) {
      if (*file.part % ranks == rank) file.input.check_while_reading();
    } else if (const auto& digest = file.digest) {
      reading(file.path, [&] { file.input.check(*digest, share++ % ranks, ranks); });
    }
  }
}

void SavedFiles::check_parts(int rank, int ranks) {
  for (File& file : files_) {
    if (const auto& digest = file.digest; digest && file.part && *file.part % ranks == rank)
      reading(file.path, [&] { file.input.check(*digest); });
  }
}

StateDict as_saved_by(const StateDict& state, int rank) {
  StateDict result = state;
  const auto erase_if = [&](const auto& goes) {
    std::erase_if(result.tensors, goes);
    std::erase_if(result.values, goes);
  };
  erase_if([](const auto& entry) { return entry.first.starts_with("ranks/"); });
  StateDict own = with_prefix(state, own_prefix(rank));
  if (const auto list = own.values.extract(kAbsent)) {
    const std::set<std::string> absent = nlohmann::json::parse(list.mapped());
    erase_if([&](const auto& entry) { return absent.contains(entry.first); });
  }
  insert_under(result, "", own);
  return result;
}

StateDict read_checkpoint(const fs::path& one, const std::vector<std::string>& prefixes) {
  SavedFiles files;
  files.open_checkpoint(one);
  files.check_wholes();
  files.check_parts();
  return files.read_all(prefixes);
}

}  // namespace lockstep::detail

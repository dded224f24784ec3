// Note [Parts]
//
// Each rank writes its shards, and any added state of its own, into rank 0's draft. A background
// save's threads may not use the World, so they meet in that folder. A rank's receipt is empty
// while it writes, then lists its files, and is deleted if it fails, which works on a full disk
// too.
//
// Sharded weights also go into files of their ranks, which rank 0 joins and then deletes. On NFS,
// hosts that write to one file can undo each other's writes within a page.

#include "draft_files.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "open_file.h"

namespace lockstep::storage {
namespace {

namespace fs = std::filesystem;
using detail::kWindow;
using detail::Snapshot;

constexpr std::string_view kModelPrefix = "model/";
constexpr const char* kWeights = "weights";
constexpr std::string_view kReceipt = "receipt-";

fs::path receipt_of(const fs::path& draft, int rank) {
  return draft / (std::string(kReceipt) + std::to_string(rank));
}

std::string describe_split(const Snapshot::Item& item) {
  std::vector<int64_t> order(item.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return item.strides[d]; });
  return format_split(
      {name_of(item.dtype, item.name), {item.sizes.begin(), item.sizes.end()}, order});
}

/// In the order in which a resume on as many ranks reads them: a parameter's moments, which are
/// neighbours, window by window.
std::vector<Output> pieces_of(const Snapshot& snapshot, bool of_model) {
  std::vector<const Snapshot::Item*> chosen;
  for (const auto& item : snapshot.items) {
    if (item.split && item.name.starts_with(kModelPrefix) == of_model) chosen.push_back(&item);
  }
  std::vector<Output> pieces;
  for (auto begin = chosen.begin(); begin != chosen.end();) {
    const auto end = std::find_if(begin + 1, chosen.end(), [&](const Snapshot::Item* next) {
      return next->memory != (*begin)->memory;
    });
    for (int64_t first = 0; first < (*begin)->count; first += kWindow) {
      for (const Snapshot::Item* item : std::span(begin, end)) {
        const int64_t count = std::min(kWindow, item->count - first);
        const auto fill = [&snapshot, item, first, count](const Write& write) {
          write(bytes_in(snapshot.read(*item, first, count)));
        };
        pieces.push_back(
            {item->name + '@' + std::to_string(item->first + first), item->dtype, {count}, fill});
      }
    }
    begin = end;
  }
  return pieces;
}

Fill filling(std::vector<Output> outputs, std::map<std::string, std::string> values = {}) {
  return [tensors = std::move(outputs), metadata = std::move(values)](const Write& write) {
    write_tensors(tensors, metadata, write);
  };
}

Digests write_each(const fs::path& draft, const detail::RankFiles& files) {
  Digests digests;
  for (const auto& [name, fill] : files)
    digests[name] = write_file(draft / name, fill, !rank_in_name(kWeights, name));
  return digests;
}

Digests await_receipt(const fs::path& draft, int rank,
                      const std::function<void()>& throw_to_give_up) {
  using namespace std::chrono_literals;
  for (auto pause = 1ms;; pause = std::min(2 * pause, 50ms)) {
    if (!fs::exists(receipt_of(draft, rank)))
      throw Fault(c10::str("rank ", rank, " could not write its part"));
    const std::string text = read_text(receipt_of(draft, rank));
    if (text.ends_with('\n')) return parse_digests(text);
    throw_to_give_up();
    std::this_thread::sleep_for(pause);
  }
}

Output joined_output(detail::SavedFiles& parts, const std::string& name) {
  const at::Tensor stored = parts.state.tensors.at(name);
  const auto fill = [&parts, stored](const Write& write) {
    if (!stored.is_contiguous()) return write(bytes_in(parts.whole(stored).contiguous()));
    for (int64_t first = 0; first < stored.numel(); first += kWindow)
      write(bytes_in(parts.read(stored, first, std::min(kWindow, stored.numel() - first), true)));
  };
  return {name, stored.scalar_type(), stored.sizes().vec(), fill};
}

/// A hard link keeps the bytes alive when the checkpoint that first had them is deleted.
Digest link_or_write_frozen(const fs::path& draft, const Fill& fill) {
  const fs::path path = draft / kFrozenFile;
  Digest digest = digest_of(fill);
  for (const StepFolder& folder : step_folders(draft.parent_path())) {
    const auto& manifest = folder.manifest;
    if (!manifest || !manifest->files.contains(kFrozenFile) ||
        manifest->files.at(kFrozenFile) != digest)
      continue;
    try {
      fs::create_hard_link(fs::canonical(folder.path / kFrozenFile), path);
      InputFile(path).check(digest);
      return digest;
    } catch (const std::runtime_error&) {
      // That file is damaged, or this file system has no links.
      fs::remove(path);
      break;
    }
  }
  return write_file(path, fill);
}

}  // namespace

Digests complete_draft(const fs::path& draft, const Snapshot& snapshot,
                       const std::vector<int>& ranks,
                       const std::function<void()>& throw_to_give_up) {
  std::map<std::string, std::string> split_weights, split_rest;
  std::vector<Output> model, rest, frozen;
  for (const auto& item : snapshot.items) {
    const bool in_model = item.name.starts_with(kModelPrefix);
    if (item.split) {
      (in_model ? split_weights : split_rest)[item.name] = describe_split(item);
    } else if (item.frozen && snapshot.link_frozen) {
      frozen.push_back(whole_output(snapshot, item));
    } else {
      (in_model ? model : rest).push_back(whole_output(snapshot, item));
    }
  }
  std::ranges::sort(rest, {}, &Output::name);
  Digests digests = write_each(draft, detail::files_of_rank(snapshot, 0));
  digests[kStateFile] = write_file(draft / kStateFile, filling(std::move(rest), split_rest));
  std::ranges::sort(frozen, {}, &Output::name);
  if (!frozen.empty()) digests[kFrozenFile] = link_or_write_frozen(draft, filling(frozen));
  for (const int rank : ranks) digests.merge(await_receipt(draft, rank, throw_to_give_up));

  std::vector<fs::path> passing;
  for (const auto& [name, digest] : Digests(digests)) {
    if (rank_in_name(kWeights, name)) passing.push_back(draft / digests.extract(name).key());
  }
  {
    detail::SavedFiles parts;
    parts.open_parts(split_weights, passing);
    for (const auto& [name, text] : split_weights) model.push_back(joined_output(parts, name));
    for (Output& output : model) output.name.erase(0, kModelPrefix.size());
    std::ranges::sort(model, {}, &Output::name);
    auto metadata = snapshot.metadata;
    // Hugging Face's loaders ask for this entry.
    metadata["format"] = "pt";
    digests[kModelFile] = write_file(draft / kModelFile, filling(std::move(model), metadata));
  }
  for (const int rank : ranks) passing.push_back(receipt_of(draft, rank));
  for (const fs::path& path : passing) fs::remove(path);
  return digests;
}

bool is_draft_file(const std::string& name) {
  return is_checkpoint_file(name) || rank_in_name(kWeights, name) || name.starts_with(kReceipt);
}

}  // namespace lockstep::storage

namespace lockstep::detail {

using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

RankFiles files_of_rank(const Snapshot& snapshot, int rank) {
  RankFiles files;
  for (const bool of_model : {false, true}) {
    std::vector<Output> pieces = pieces_of(snapshot, of_model);
    if (!pieces.empty())
      files[file_of_rank(of_model ? kWeights : kPart, rank)] = filling(std::move(pieces));
  }
  if (rank == 0 || snapshot.values.empty()) return files;
  std::vector<Output> own;
  for (const auto& item : snapshot.items) {
    if (!item.split) own.push_back(whole_output(snapshot, item));
  }
  files[file_of_rank(kOwn, rank)] = filling(std::move(own), snapshot.values);
  return files;
}

bool announce_files(const fs::path& draft, int rank) {
  try {
    write_file(
        receipt_of(draft, rank), [](const Write&) {}, false);
    return true;
  } catch (const Fault&) {
    return false;
  }
}

void write_files(const fs::path& draft, int rank, const RankFiles& files) {
  auto withdraw = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove(receipt_of(draft, rank), ignored);
  });
  naming_file(c10::str("write rank ", rank, "'s part of a checkpoint in").c_str(),
              draft.parent_path(), [&] {
                const std::string receipt = format_digests(write_each(draft, files)) + '\n';
                sync_path(draft);
                write_file(
                    receipt_of(draft, rank), [&](const Write& write) { write(receipt); }, false);
              });
  withdraw.release();
}

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>

#include <list>
#include <memory>
#include <unordered_map>

namespace lockstep::storage {
struct TensorEntry;
}  // namespace lockstep::storage

namespace lockstep::detail {

/// Open tensor files, of which only the headers have been read. All calls throw CheckpointError,
/// and DamageError where that is proven.
class SavedFiles final : public Source {
 public:
  SavedFiles();
  ~SavedFiles() override;
  SavedFiles(const SavedFiles&) = delete;
  SavedFiles& operator=(const SavedFiles&) = delete;

  /// A rank's own added state comes under own_prefix().
  void open_checkpoint(const std::filesystem::path& one);
  /// Whatever read_safetensors() takes.
  void open_model(const std::filesystem::path& path);
  /// Adds the files' pieces to the tensors that `split` describes.
  void open_parts(const std::map<std::string, std::string>& split,
                  const std::vector<std::filesystem::path>& parts);

  at::Tensor read(const at::Tensor& stored, std::int64_t first, std::int64_t count,
                  bool wanted) override;
  /// Fetches what starts with one of `prefixes`, if it fits in memory, and leaves out the rest.
  StateDict read_all(const std::vector<std::string>& prefixes = {""});

  /// Equal on ranks that have opened the very same files.
  std::string identity() const;
  bool has_parts() const;
  /// This rank's share of checking all files but the parts, and of checking those. What it reads of
  /// its share of the parts between the two is not read again.
  void check_wholes(int rank = 0, int ranks = 1);
  void check_parts(int rank = 0, int ranks = 1);

  /// See Note [Placeholders].
  StateDict state;

 private:
  struct File;
  struct Piece {
    File* file;
    std::int64_t offset;
    std::int64_t first;
    std::int64_t count;
  };
  struct Stored {
    std::string name;
    at::Tensor placeholder;
    std::vector<Piece> pieces{};
  };

  File& open(const std::filesystem::path& path);
  Stored& add(const std::string& name, const at::Tensor& placeholder);
  void add_whole(File& file, const std::string& prefix, const storage::TensorEntry& entry);
  void open_shards(const std::filesystem::path& index);

  std::list<File> files_;
  /// By the placeholders' storage, which their views share.
  std::unordered_map<const void*, Stored> stored_;
};

inline std::string own_prefix(int rank) {
  return "ranks/" + std::to_string(rank) + "/";
}
/// The value in a rank's own state that lists the names not to take from rank 0, as JSON.
inline constexpr const char* kAbsent = "absent";

/// Rank 0's `state` with what that rank has saved in place of it, and without other ranks' own.
StateDict as_saved_by(const StateDict& state, int rank);

}  // namespace lockstep::detail

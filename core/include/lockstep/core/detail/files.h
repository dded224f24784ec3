#pragma once

// Writing so that a crash leaves the old file or the new one.

#include <lockstep/core/error.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// The cause of a failure, which naming_file() completes.
class FileFault : public std::runtime_error {
 public:
  explicit FileFault(const std::string& cause, bool proves = true)
      : std::runtime_error(cause), proves_damage(proves) {}

  /// If not, the file may be sound: the system failed to read it, or its format is newer.
  bool proves_damage;
};

[[noreturn]] void throw_errno(int code);

/// Runs `work`, and turns what it throws into "cannot VERB PATH: cause".
template <typename Thrown = CheckpointError, typename Work>
auto naming_file(const char* verb, const std::filesystem::path& path, Work&& work) {
  const auto error = [&](const std::string& cause) {
    return Thrown(std::string("cannot ") + verb + " " + path.string() + ": " + cause);
  };
  try {
    return work();
  } catch (const FileFault& fault) {
    throw error(fault.what());
  } catch (const std::filesystem::filesystem_error& fault) {
    throw error(fault.code().message() + " (" + fault.path1().string() + ")");
  }
}

/// Makes a file's bytes, or a folder's entries, durable.
void sync_path(const std::filesystem::path& path);

inline constexpr std::string_view kTemporaryPrefix = ".lockstep-partial-";

/// A fresh name in `folder` that starts with kTemporaryPrefix.
std::filesystem::path temporary_in(const std::filesystem::path& folder);

/// Gives `path` the owner, the group and the mode of `model`, if that exists. Where the group
/// cannot be had, it gets no access.
void copy_access(const std::filesystem::path& model, const std::filesystem::path& path);

/// A file that takes its target's place and access in commit(). Until then it has no name, so even
/// a kill leaves nothing behind, or else a hidden one where the file system needs that, as NFS
/// does.
class FileReplacement {
 public:
  explicit FileReplacement(const std::filesystem::path& target);
  /// Removes what was not committed.
  ~FileReplacement();
  FileReplacement(const FileReplacement&) = delete;
  FileReplacement& operator=(const FileReplacement&) = delete;

  /// Where to write. It is empty.
  const std::filesystem::path& draft() const { return draft_; }
  void commit() const;

 private:
  std::filesystem::path target_;
  std::filesystem::path hidden_;
  std::filesystem::path draft_;
  int descriptor_;
};

}  // namespace lockstep::detail

#include <fcntl.h>
#include <lockstep/core/detail/files.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

namespace lockstep::detail {

namespace fs = std::filesystem;

void throw_errno(int code) {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  throw FileFault(std::generic_category().message(code) +
                      (full ? "; make room and try again: earlier files are untouched" : ""),
                  code == ENOENT);
}

void sync_path(const fs::path& path) {
  const int descriptor = ::open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw_errno(errno);
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some network file systems cannot sync a folder, and need not.
  if (code != 0 && code != EINVAL && code != ENOTSUP) throw_errno(code);
}

fs::path temporary_in(const fs::path& folder) {
  std::random_device device;
  const std::uint64_t high = device();
  return folder / (std::string(kTemporaryPrefix) + std::to_string(high << 32 | device()));
}

// Renaming would put a regular file in the place of a link, a device or a pipe.
FileReplacement::FileReplacement(const fs::path& target)
    : target_(fs::weakly_canonical(target)), draft_(temporary_in(target_.parent_path())) {
  if (fs::exists(target_) && !fs::is_regular_file(target_)) {
    throw FileFault("it is not a regular file");
  }
}

FileReplacement::~FileReplacement() {
  std::error_code ignored;
  fs::remove(draft_, ignored);
}

void FileReplacement::commit() const {
  sync_path(draft_);
  fs::rename(draft_, target_);
  sync_path(target_.parent_path());
}

}  // namespace lockstep::detail

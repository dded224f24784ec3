#include <fcntl.h>
#include <lockstep/core/detail/files.h>
#include <sys/stat.h>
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

void copy_access(const fs::path& model, const fs::path& path) {
  struct stat old {};
  if (::stat(model.c_str(), &old) != 0) return;
  const bool has_group = ::chown(path.c_str(), old.st_uid, old.st_gid) == 0 ||
                         ::chown(path.c_str(), -1, old.st_gid) == 0;
  // Some file systems have no modes.
  ::chmod(path.c_str(), old.st_mode & (has_group ? 07777 : 07707));
}

// Renaming would put a regular file in the place of a link, a device or a pipe.
FileReplacement::FileReplacement(const fs::path& target)
    : target_(fs::weakly_canonical(fs::absolute(target))),
      hidden_(temporary_in(target_.parent_path())) {
  if (fs::exists(target_) && !fs::is_regular_file(target_)) {
    throw FileFault("it is not a regular file");
  }
  // The target may be private.
  const mode_t mode = fs::exists(target_) ? 0600 : 0666;
  descriptor_ = ::open(target_.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  draft_ = "/proc/self/fd/" + std::to_string(descriptor_);
  if (descriptor_ >= 0) return;
  draft_ = hidden_;
  descriptor_ = ::open(hidden_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) throw_errno(errno);
}

FileReplacement::~FileReplacement() {
  ::close(descriptor_);
  std::error_code ignored;
  fs::remove(hidden_, ignored);
}

void FileReplacement::commit() const {
  sync_path(draft_);
  // A link cannot replace a file.
  if (draft_ != hidden_ &&
      ::linkat(AT_FDCWD, draft_.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw_errno(errno);
  }
  copy_access(target_, hidden_);
  fs::rename(hidden_, target_);
  sync_path(target_.parent_path());
}

}  // namespace lockstep::detail

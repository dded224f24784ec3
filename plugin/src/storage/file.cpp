#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep::storage {
namespace {

// Small enough to be still in the cache for the second of hashing and copying.
constexpr size_t kChunkBytes = size_t{1} << 20;

using detail::throw_errno;

std::string hexadecimal(uint64_t value) {
  std::string text(16, '0');
  for (size_t i = text.size(); i-- > 0; value >>= 4) text[i] = "0123456789abcdef"[value & 15];
  return text;
}

}  // namespace

std::string checksum_of(std::string_view bytes) {
  return hexadecimal(XXH3_64bits(bytes.data(), bytes.size()));
}

struct File::Hash {
  XXH3_state_t state;
};

File::File(const std::filesystem::path& path, Mode mode) : hash_(std::make_unique<Hash>()) {
  XXH3_64bits_reset(&hash_->state);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int flags = mode == Mode::Read ? O_RDONLY | O_NONBLOCK : O_RDWR | O_CREAT | O_EXCL;
  descriptor_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw_errno(errno);
  struct stat status {};
  const int error = ::fstat(descriptor_, &status) == 0 ? 0 : errno;
  if (error != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    if (error != 0) throw_errno(error);
    throw Fault("it is not a regular file");
  }
  size_ = static_cast<uint64_t>(status.st_size);
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::read(void* data, size_t bytes) {
  auto* next = static_cast<char*>(data);
  while (bytes > 0) {
    const ssize_t count = ::read(descriptor_, next, std::min(bytes, kChunkBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno(errno);
    if (count == 0) throw Fault("it is truncated after " + std::to_string(position_) + " bytes");
    XXH3_64bits_update(&hash_->state, next, count);
    next += count;
    bytes -= count;
    position_ += count;
  }
}

void File::write(const void* data, size_t bytes) {
  fill_gap(position_, data, bytes);
  XXH3_64bits_update(&hash_->state, data, bytes);
  position_ += bytes;
}

uint64_t File::skip(uint64_t bytes) {
  has_gaps_ = true;
  return std::exchange(position_, position_ + bytes);
}

void File::fill_gap(uint64_t start, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = ::pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done,
                                   static_cast<off_t>(start + done));
    if (count < 0 && errno != EINTR) throw_errno(errno);
    done += std::max<ssize_t>(count, 0);
  }
}

void File::sync_and_close() {
  if (has_gaps_) {
    XXH3_64bits_reset(&hash_->state);
    std::string chunk(kChunkBytes, '\0');
    for (const uint64_t end = std::exchange(position_, 0); position_ < end;) {
      read(chunk.data(), std::min<uint64_t>(chunk.size(), end - position_));
    }
  }
  if (::fsync(descriptor_) != 0) throw_errno(errno);
  const int closed = ::close(descriptor_);
  descriptor_ = -1;
  if (closed != 0 && errno != EINTR) throw_errno(errno);
}

Digest File::digest() const {
  return {position_, hexadecimal(XXH3_64bits_digest(&hash_->state))};
}

}  // namespace lockstep::storage

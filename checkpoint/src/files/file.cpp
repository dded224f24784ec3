#include "file.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "json_formats.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep::storage {
namespace {

// Small enough to be still in the cache for the second of hashing and copying.
constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr uint64_t kBlockBytes = uint64_t{4} << 20;
constexpr size_t kDigits = 16;

using detail::throw_errno;

std::string hexadecimal(uint64_t value) {
  std::string text(kDigits, '0');
  for (size_t i = text.size(); i-- > 0; value >>= 4) text[i] = "0123456789abcdef"[value & 15];
  return text;
}

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }
  void add(std::string_view bytes) { XXH3_64bits_update(&state_, bytes.data(), bytes.size()); }
  std::string text() const { return hexadecimal(XXH3_64bits_digest(&state_)); }

 private:
  XXH3_state_t state_{};
};

}  // namespace

std::string checksum_of(std::string_view bytes) {
  return hexadecimal(XXH3_64bits(bytes.data(), bytes.size()));
}

Digest digest_of(const Fill& fill) {
  Digest digest;
  Checksum all, block;
  fill([&](std::string_view bytes) {
    while (!bytes.empty()) {
      const std::string_view chunk = bytes.substr(
          0, std::min<uint64_t>(kChunkBytes, kBlockBytes - digest.bytes % kBlockBytes));
      all.add(chunk);
      block.add(chunk);
      bytes.remove_prefix(chunk.size());
      digest.bytes += chunk.size();
      if (digest.bytes % kBlockBytes == 0) digest.blocks += std::exchange(block, {}).text();
    }
  });
  if (digest.bytes % kBlockBytes != 0) digest.blocks += block.text();
  digest.checksum = all.text();
  return digest;
}

Digest write_file(const std::filesystem::path& path, const Fill& fill, bool durable) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) throw_errno(errno);
  auto close_on_failure = c10::make_scope_exit([&] { ::close(descriptor); });
  Digest digest = digest_of([&](const Write& hash) {
    fill([&](std::string_view bytes) {
      while (!bytes.empty()) {
        const ssize_t count =
            ::write(descriptor, bytes.data(), std::min(bytes.size(), kChunkBytes));
        if (count < 0 && errno != EINTR) throw_errno(errno);
        if (count <= 0) continue;
        hash(bytes.substr(0, count));
        bytes.remove_prefix(count);
      }
    });
  });
  // Network file systems may report a full disk only in these two.
  if (durable && ::fsync(descriptor) != 0) throw_errno(errno);
  close_on_failure.release();
  if (::close(descriptor) != 0 && errno != EINTR) throw_errno(errno);
  return digest;
}

Digest write_text(const std::filesystem::path& path, std::string_view text) {
  return write_file(path, [&](const Write& write) { write(text); });
}

std::string read_text(const std::filesystem::path& path) {
  InputFile file(path);
  if (file.size() > kMaxJsonBytes) throw Fault("it is over the limit of 64 MiB");
  std::string text(file.size(), '\0');
  file.read(0, text.data(), text.size());
  return text;
}

struct InputFile::Progress {
  Checksum sum{};
  uint64_t position = 0;
};

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  if (descriptor_ < 0) throw_errno(errno);
  struct stat status {};
  const int error = ::fstat(descriptor_, &status) == 0 ? 0 : errno;
  if (error != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    if (error != 0) throw_errno(error);
    throw Fault("it is not a regular file");
  }
  size_ = static_cast<uint64_t>(status.st_size);
  identity_ =
      c10::str(status.st_ino, ' ', size_, ' ', status.st_ctim.tv_sec, '.', status.st_ctim.tv_nsec);
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

void InputFile::read_unchecked(uint64_t offset, void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done,
                                  static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) throw_errno(errno);
    if (count == 0)
      throw Fault("it is truncated after " + std::to_string(offset + done) + " bytes");
    done += std::max<ssize_t>(count, 0);
  }
}

void InputFile::read(uint64_t offset, void* data, size_t bytes) {
  read_unchecked(offset, data, bytes);
  if (!progress_ || offset < progress_->position) return;
  hash_up_to(offset);
  progress_->sum.add({static_cast<const char*>(data), bytes});
  progress_->position += bytes;
}

void InputFile::hash_up_to(uint64_t end) {
  std::string chunk;
  for (uint64_t& position = progress_->position; position < end; position += chunk.size()) {
    chunk.resize(std::min<uint64_t>(kChunkBytes, end - position));
    read_unchecked(position, chunk.data(), chunk.size());
    progress_->sum.add(chunk);
  }
}

void InputFile::check_while_reading() {
  progress_ = std::make_unique<Progress>();
}

void InputFile::check(const Digest& expected, int share, int shares) {
  const auto finish = [&](uint64_t start, uint64_t end, std::string_view checksum) {
    if (!progress_) progress_ = std::make_unique<Progress>(Progress{.position = start});
    const auto done = c10::make_scope_exit([&] { progress_.reset(); });
    hash_up_to(end);
    if (progress_->sum.text() != checksum)
      throw Fault("its checksum does not match: it was altered after it was written");
  };
  const uint64_t blocks = (size_ + kBlockBytes - 1) / kBlockBytes;
  if (shares == 1 || expected.blocks.size() != blocks * kDigits) {
    if (share == 0) finish(0, size_, expected.checksum);
    return;
  }
  for (uint64_t k = share; k < blocks; k += shares) {
    finish(k * kBlockBytes, std::min((k + 1) * kBlockBytes, size_),
           std::string_view(expected.blocks).substr(k * kDigits, kDigits));
  }
}

}  // namespace lockstep::storage

#pragma once

#include <lockstep/core/detail/files.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace lockstep::storage {

using Fault = detail::FileFault;
using detail::naming_file;

struct Digest {
  uint64_t bytes = 0;
  std::string checksum;
};

/// XXH3, 64 bits, as 16 hexadecimal digits.
std::string checksum_of(std::string_view bytes);

/// A regular file that is read or written from start to end, and hashed on the way.
class File {
 public:
  enum class Mode { Read, Create };

  /// `Create` fails if the file exists.
  File(const std::filesystem::path& path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  /// The size when it was opened.
  uint64_t size() const { return size_; }
  void read(void* data, size_t bytes);
  void write(const void* data, size_t bytes);
  /// Leaves a gap, and returns where it starts. The file is then hashed when it is closed.
  uint64_t skip(uint64_t bytes);
  void fill_gap(uint64_t start, const void* data, size_t bytes);
  /// Puts what was written on the disk. Network file systems may report a full disk only here.
  void sync_and_close();
  /// Of all that was read or written.
  Digest digest() const;

 private:
  struct Hash;
  std::unique_ptr<Hash> hash_;
  int descriptor_ = -1;
  uint64_t size_ = 0;
  uint64_t position_ = 0;
  bool has_gaps_ = false;
};

}  // namespace lockstep::storage

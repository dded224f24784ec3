#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/core/detail/files.h>

#include <memory>

namespace lockstep::storage {

using Fault = detail::FileFault;
using detail::Fill;
using detail::naming_file;
using detail::Write;

/// Checksums are XXH3, 64 bits, as 16 hexadecimal digits.
std::string checksum_of(std::string_view bytes);

struct Digest {
  uint64_t bytes = 0;
  std::string checksum;
  /// The checksum of each 4 MiB in turn, so that ranks can share the checking. It may be empty.
  std::string blocks;

  bool operator==(const Digest&) const = default;
};

Digest digest_of(const Fill& fill);

/// Only a `durable` file is on the disk on return. Throws Fault.
Digest write_file(const std::filesystem::path& path, const Fill& fill, bool durable = true);
Digest write_text(const std::filesystem::path& path, std::string_view text);
/// Up to 64 MiB. Throws Fault.
std::string read_text(const std::filesystem::path& path);

/// A regular file. All calls throw Fault.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  /// The size when it was opened.
  uint64_t size() const { return size_; }
  /// Differs between a file and its copy, but not between hosts that share it.
  const std::string& identity() const { return identity_; }
  void read(uint64_t offset, void* data, size_t bytes);

  /// From now on, what is read in ascending order is not read again for check().
  void check_while_reading();
  /// Checks one of so many shares of the file.
  void check(const Digest& expected, int share = 0, int shares = 1);

 private:
  struct Progress;
  void read_unchecked(uint64_t offset, void* data, size_t bytes) const;
  void hash_up_to(uint64_t end);

  int descriptor_;
  uint64_t size_ = 0;
  std::string identity_;
  std::unique_ptr<Progress> progress_;
};

}  // namespace lockstep::storage

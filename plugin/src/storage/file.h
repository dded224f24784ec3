#pragma once

#include <lockstep/kernels/error.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace lockstep::storage {

/// The cause of a failure, which `naming_file` completes.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Runs `work`, and turns what it throws into "cannot VERB PATH: cause".
template <typename Work>
auto naming_file(const char* verb, const std::filesystem::path& path, Work&& work) {
  const auto error = [&](const std::string& cause) {
    return CheckpointError(std::string("cannot ") + verb + " " + path.string() + ": " + cause);
  };
  try {
    return work();
  } catch (const Fault& fault) {
    throw error(fault.what());
  } catch (const std::filesystem::filesystem_error& fault) {
    throw error(fault.code().message() + " (" + fault.path1().string() + ")");
  }
}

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
};

/// Makes the folder's entries durable.
void sync_folder(const std::filesystem::path& folder);

inline constexpr std::string_view kTemporaryPrefix = ".lockstep-partial-";

/// A fresh name in `folder` that starts with kTemporaryPrefix.
std::filesystem::path temporary_in(const std::filesystem::path& folder);

}  // namespace lockstep::storage

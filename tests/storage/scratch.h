#pragma once

#include <gmock/gmock.h>
#include <lockstep/core/error.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

namespace lockstep::storage_test {

namespace fs = std::filesystem;

/// Gives each test an empty folder.
class InScratch : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "lockstep-storage-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    folder = name;
  }
  void TearDown() override { fs::remove_all(folder); }

  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const auto& entry : fs::directory_iterator(folder)) all.insert(entry.path().filename());
    return all;
  }

  fs::path folder;
};

/// While it lives, writes fail beyond `bytes` of a file, as on a full disk.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FullDisk() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

inline std::string bytes_in(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void put_bytes(const fs::path& path, const std::string& bytes) {
  fs::remove(path);  // Truncating makes ext4 flush the file, which is slow.
  std::ofstream(path, std::ios::binary) << bytes;
}

/// The message of the CheckpointError that `work` throws.
template <typename Work>
std::string refusal(Work work) {
  try {
    work();
  } catch (const CheckpointError& error) {
    return error.what();
  }
  return "accepted";
}

}  // namespace lockstep::storage_test

#pragma once

#include <gmock/gmock.h>
#include <lockstep/core/error.h>
#include <lockstep/reference_models/vocoder.h>
#include <sndfile.h>

#include <fstream>
#include <sstream>

#include "text.h"

/// Skips the test unless LOCKSTEP_TEST_DATA is set, and names that folder `data`.
#define REQUIRE_TEST_DATA(data)                                                            \
  if (!std::getenv("LOCKSTEP_TEST_DATA")) GTEST_SKIP() << "LOCKSTEP_TEST_DATA is not set"; \
  const fs::path data = std::getenv("LOCKSTEP_TEST_DATA")

namespace lockstep::vocoder {

using reference_models::Architecture;
using reference_models::ModelConfig;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Spelled as numbers, since libsndfile before 1.1 lacks the names.
inline constexpr int kMp3Format = 0x230000 | 0x0082;

/// Gives each test an empty folder.
class InFolder : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override { fs::remove_all(folder); }

  fs::path put(const fs::path& name, const std::string& bytes) const;

  /// `samples` is [time] or [time, channels].
  fs::path put_sound(const fs::path& name, const at::Tensor& samples, int rate = 22050,
                     int format = SF_FORMAT_WAV | SF_FORMAT_PCM_16) const;

  /// A NumPy file with this header text, or with the plain one of fp32 `values`.
  fs::path put_npy(const fs::path& name, const at::Tensor& values, std::string header = "") const;

  fs::path folder;
};

std::string contents(const fs::path& file);
at::Tensor read_sound(const fs::path& file, int rate = 22050);

/// The same warbling chord at any rate.
at::Tensor chord(double seconds, int rate = 22050, double pitch = 200);

/// Both architectures, small enough for a test.
std::vector<ModelConfig> test_models();

/// The same with other audio, upsamplers and priors than the authors'.
std::vector<ModelConfig> variant_models();

/// A model in which every weight matters: a new one's output convolutions are zero.
std::shared_ptr<reference_models::Vocoder> lively_model(const ModelConfig& config,
                                                        bool initialized = true);

/// The message of the UsageError that `work` throws.
std::string usage_error(const std::function<void()>& work);

}  // namespace lockstep::vocoder

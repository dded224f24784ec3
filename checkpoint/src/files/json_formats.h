// The JSON documents, to and from text. Only their syntax is checked here.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "file.h"

namespace lockstep::storage {

inline constexpr uint64_t kMaxJsonBytes = uint64_t{64} << 20;
inline constexpr size_t kMaxDimensions = 64;

struct TensorEntry {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t begin = 0;
  int64_t end = 0;
};

/// A safetensors header.
struct Header {
  std::vector<TensorEntry> tensors;
  std::map<std::string, std::string> values;
};

/// By the files' names.
using Digests = std::map<std::string, Digest>;

struct Manifest {
  int64_t step = 0;
  std::optional<double> metric;
  std::map<std::string, std::string> values;
  Digests files;
};

/// A tensor that lies in pieces in the ranks' parts.
struct SplitTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  /// Its dimensions in the memory that the pieces are runs of, the outermost first.
  std::vector<int64_t> order;
};

inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kStateFile = "state.safetensors";
inline constexpr const char* kFrozenFile = "frozen.safetensors";
inline constexpr const char* kDescentFile = "descent.json";
/// A rank's files are "KIND-RANK.safetensors". They have its shards, and its own added state.
inline constexpr const char* kPart = "part";
inline constexpr const char* kOwn = "rank";

std::string file_of_rank(std::string_view kind, int rank);
std::optional<int> rank_in_name(std::string_view kind, std::string_view name);

/// Padded so that the data starts at a multiple of 8 bytes.
std::string format_header(const Header& header);
Header parse_header(std::string_view text);

std::string format_manifest(const Manifest& manifest);
/// Also checks the format's version, and the manifest's own checksum.
Manifest parse_manifest(std::string_view text);

std::string format_digests(const Digests& files);
Digests parse_digests(std::string_view text);

std::string format_split(const SplitTensor& tensor);
SplitTensor parse_split(std::string_view text);

std::string format_descent(const detail::Descent& descent);
detail::Descent parse_descent(std::string_view text);

/// Of a sharded model: the file of each tensor.
std::map<std::string, std::string> parse_index(std::string_view text);

/// Text from a file, quoted and cut short for a message.
std::string in_quotes(std::string_view text);

}  // namespace lockstep::storage

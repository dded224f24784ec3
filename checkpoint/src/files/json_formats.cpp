#include "json_formats.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "strict_json.h"

namespace lockstep::storage {
namespace {

using Json = nlohmann::json;
using Values = std::map<std::string, std::string>;

constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kFormatName = "lockstep-checkpoint";
constexpr int64_t kFormatVersion = 3;

const Json& member(const Json& object, const char* key, const std::string& owner) {
  const auto found = object.find(key);
  if (found == object.end()) throw Fault(owner + " has no '" + key + "'");
  return *found;
}

int64_t as_count(const Json& value, const std::string& what) {
  if (!value.is_number_unsigned() ||
      value.get<uint64_t>() > static_cast<uint64_t>(std::numeric_limits<int64_t>::max())) {
    throw Fault(what + " is not a whole number from 0 to 2^63 - 1");
  }
  return value.get<int64_t>();
}

std::vector<int64_t> as_counts(const Json& array, const std::string& what) {
  if (!array.is_array()) throw Fault(what + " is not an array");
  const std::string element_name = "an element of " + what;
  std::vector<int64_t> counts;
  for (const Json& element : array) counts.push_back(as_count(element, element_name));
  return counts;
}

std::string as_text(const Json& value, const std::string& what) {
  if (!value.is_string()) throw Fault(what + " is not a string");
  return value.get<std::string>();
}

Values as_values(const Json& object, const std::string& what) {
  if (!object.is_object()) throw Fault(what + " is not an object");
  Values values;
  for (const auto& item : object.items()) {
    values[item.key()] = as_text(item.value(), "the value " + in_quotes(item.key()));
  }
  return values;
}

void require_utf8(const std::string& text, const std::string& what) {
  try {
    Json(text).dump();
  } catch (const Json::type_error&) {
    throw Fault(what + " is not UTF-8; keep binary data in a tensor of bytes");
  }
}

Json from_values(const Values& values) {
  for (const auto& [name, value] : values) {
    require_utf8(name, "the name " + in_quotes(name));
    require_utf8(value, "the value " + in_quotes(name));
  }
  return values;
}

void require_few_dimensions(const TensorEntry& entry) {
  if (entry.shape.size() > kMaxDimensions) {
    throw Fault("tensor " + in_quotes(entry.name) + " is over the limit of 64 dimensions");
  }
}

// Nothing is written that the reader would refuse.
std::string within_limits(std::string text) {
  if (text.size() > kMaxJsonBytes) {
    throw Fault("its names and values take more than the limit of 64 MiB; keep bulk in tensors");
  }
  StrictJson::parse_object(text);
  return text;
}

Json from_digests(const Digests& files) {
  Json object = Json::object();
  for (const auto& [name, digest] : files) {
    object[name] = {
        {"bytes", digest.bytes}, {"checksum", digest.checksum}, {"blocks", digest.blocks}};
  }
  return object;
}

Digests as_digests(const Json& object) {
  if (!object.is_object()) throw Fault("'files' is not an object");
  Digests files;
  for (const auto& item : object.items()) {
    const Json& file = item.value();
    const std::string owner = in_quotes(item.key());
    files[item.key()] = {
        static_cast<uint64_t>(as_count(member(file, "bytes", owner), "a file's size")),
        as_text(member(file, "checksum", owner), "a file's checksum"),
        as_text(file.value("blocks", Json("")), "a file's checksums")};
  }
  return files;
}

// The end of a manifest, which vouches for all the bytes before it.
std::string seal(std::string_view body) {
  return R"("checksum": ")" + checksum_of(body) + "\"\n}\n";
}

}  // namespace

std::string in_quotes(std::string_view text) {
  constexpr size_t kLongest = 200;
  std::string quoted = "'";
  for (const char c : text.substr(0, kLongest)) {
    quoted += static_cast<unsigned char>(c) < ' ' ? '?' : c;
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

std::string format_header(const Header& header) {
  Json root = Json::object();
  if (!header.values.empty()) root[kMetadataKey] = from_values(header.values);
  for (const TensorEntry& entry : header.tensors) {
    if (entry.name == kMetadataKey) throw Fault("the format reserves the name '__metadata__'");
    if (root.contains(entry.name))
      throw Fault("two tensors have the name " + in_quotes(entry.name));
    require_utf8(entry.name, "the name " + in_quotes(entry.name));
    require_few_dimensions(entry);
    root[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string text = root.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return within_limits(std::move(text));
}

Header parse_header(std::string_view text) {
  const Json root = StrictJson::parse_object(text);
  Header header;
  for (const auto& item : root.items()) {
    const Json& entry = item.value();
    if (item.key() == kMetadataKey) {
      if (!entry.is_null()) header.values = as_values(entry, kMetadataKey);
      continue;
    }
    const std::string owner = "tensor " + in_quotes(item.key());
    const auto offsets = as_counts(member(entry, "data_offsets", owner), "the offsets of " + owner);
    if (offsets.size() != 2) throw Fault(owner + " does not have two offsets");
    header.tensors.push_back({item.key(),
                              as_text(member(entry, "dtype", owner), "the dtype of " + owner),
                              as_counts(member(entry, "shape", owner), "the shape of " + owner),
                              offsets[0], offsets[1]});
    require_few_dimensions(header.tensors.back());
  }
  return header;
}

Values parse_index(std::string_view text) {
  return as_values(member(StrictJson::parse_object(text), "weight_map", "it"), "'weight_map'");
}

std::string file_of_rank(std::string_view kind, int rank) {
  return std::string(kind) + '-' + std::to_string(rank) + ".safetensors";
}

std::optional<int> rank_in_name(std::string_view kind, std::string_view name) {
  int rank = -1;
  const std::string_view rest = name.substr(std::min(kind.size() + 1, name.size()));
  std::from_chars(rest.data(), rest.data() + rest.size(), rank);
  return rank >= 0 && name == file_of_rank(kind, rank) ? std::optional(rank) : std::nullopt;
}

std::string format_manifest(const Manifest& manifest) {
  const Json root = {{"format", kFormatName},
                     {"version", kFormatVersion},
                     {"step", manifest.step},
                     {"metric", manifest.metric ? Json(*manifest.metric) : Json()},
                     {"values", from_values(manifest.values)},
                     {"files", from_digests(manifest.files)}};
  std::string body = root.dump(2);
  body.replace(body.rfind('\n'), std::string::npos, ",\n  ");
  return within_limits(body + seal(body));
}

Manifest parse_manifest(std::string_view text) {
  const Json root = StrictJson::parse_object(text);
  if (root.value("format", Json()) != kFormatName) {
    throw Fault("it is not the manifest of a Lockstep checkpoint");
  }
  const bool sealed = text.ends_with(seal(text.substr(0, text.size() - seal("").size())));
  const int64_t version = as_count(member(root, "version", "it"), "its version");
  // A later format may do without this checksum. Where there is one, it vouches for the version
  // too.
  if (version > kFormatVersion && (sealed || !root.contains("checksum"))) {
    throw Fault("it has format version " + std::to_string(version) +
                    ", and this Lockstep reads up to " + std::to_string(kFormatVersion) +
                    "; use a newer Lockstep",
                /*proves=*/false);
  }
  if (!sealed) throw Fault("its checksum does not match: it was altered after it was written");
  Manifest manifest;
  manifest.step = as_count(member(root, "step", "it"), "its step");
  if (const Json& metric = member(root, "metric", "it"); !metric.is_null()) {
    if (!metric.is_number()) throw Fault("its metric is not a number");
    manifest.metric = metric.get<double>();
  }
  manifest.values = as_values(member(root, "values", "it"), "'values'");
  const Json& files = member(root, "files", "it");
  manifest.files = as_digests(files);
  for (const char* name : {kModelFile, kStateFile}) member(files, name, "'files'");
  for (const auto& [name, digest] : manifest.files) {
    if (name != kModelFile && name != kStateFile && name != kFrozenFile &&
        !rank_in_name(kPart, name) && !rank_in_name(kOwn, name))
      throw Fault("it lists " + in_quotes(name) + ", which is no file of a checkpoint");
  }
  return manifest;
}

std::string format_digests(const Digests& files) {
  return from_digests(files).dump();
}

Digests parse_digests(std::string_view text) {
  return as_digests(StrictJson::parse_object(text));
}

std::string format_split(const SplitTensor& tensor) {
  return Json{{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"order", tensor.order}}.dump();
}

SplitTensor parse_split(std::string_view text) {
  const Json root = StrictJson::parse_object(text);
  const std::string owner = "a tensor in parts";
  return {as_text(member(root, "dtype", owner), "the dtype of " + owner),
          as_counts(member(root, "shape", owner), "the shape of " + owner),
          as_counts(member(root, "order", owner), "the order of " + owner)};
}

std::string format_descent(const detail::Descent& descent) {
  return Json{{"line", descent.line}, {"earlier", descent.earlier}}.dump(2) + '\n';
}

detail::Descent parse_descent(std::string_view text) {
  const Json root = StrictJson::parse_object(text);
  detail::Descent descent{as_text(member(root, "line", "it"), "its line")};
  for (const auto& item : member(root, "earlier", "it").items())
    descent.earlier[item.key()] = as_count(item.value(), "a step");
  return descent;
}

}  // namespace lockstep::storage

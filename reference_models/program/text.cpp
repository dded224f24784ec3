#include "text.h"

#include <iconv.h>
#include <lockstep/core/detail/files.h>
#include <lockstep/core/error.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

namespace lockstep::vocoder {
namespace {

std::optional<std::string> to_utf8(std::string bytes, const char* encoding, size_t growth) {
  std::string text(bytes.size() * growth, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv_t converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  ::iconv(converter, &in, &in_left, &out, &out_left);
  ::iconv_close(converter);
  if (in_left > 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

std::optional<std::string> decode_text(const std::string& bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return to_utf8(bytes, "UTF-16", 2);
  }
  if (bytes.find('\0') != std::string::npos) return std::nullopt;
  if (auto text = to_utf8(bytes, "UTF-8", 1)) return text;
  return to_utf8(bytes, "WINDOWS-1252", 3);
}

}  // namespace

std::string read_text(const fs::path& path, const std::string& what, uintmax_t max_bytes) {
  const auto refuse = [&](const std::string& why) {
    return UsageError("cannot read the " + what + " " + path.string() + ": " + why);
  };
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) throw refuse(error.message());
  if (size > max_bytes) throw refuse("it is over " + std::to_string(max_bytes >> 20) + " MiB");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary)
           .read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw refuse(std::strerror(errno));
  }
  auto decoded = decode_text(bytes);
  if (!decoded) throw refuse("it is not text; save it as UTF-8");

  std::string text = std::move(*decoded);
  size_t kept = 0;
  for (size_t i = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  return text;
}

void write_file(const fs::path& path, std::string_view bytes) {
  detail::naming_file<Error>("write", path, [&] {
    const detail::FileReplacement replacement(path);
    std::ofstream file(replacement.draft(), std::ios::binary);
    file << bytes;
    file.close();
    if (!file) detail::throw_errno(errno);
    replacement.commit();
  });
}

bool prepare_folder(const fs::path& folder) {
  std::error_code error;
  const bool created = fs::create_directories(folder, error);
  if (error || ::access(folder.c_str(), W_OK) != 0) {
    throw UsageError("cannot write in " + folder.string() + ": " +
                     (error ? error.message() : std::strerror(errno)) + "; give another --out");
  }
  return created;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  std::error_code error;
  const fs::path relative = fs::relative(fs::absolute(path), fs::absolute(folder), error);
  return !relative.empty() && *relative.begin() != "..";
}

std::string valid_utf8(std::string_view bytes) {
  using nlohmann::json;
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace lockstep::vocoder

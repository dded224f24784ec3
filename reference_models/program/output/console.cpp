#include "output/console.h"

#include <sstream>

namespace lockstep::vocoder {
namespace {

/// File names are the user's data. They must not drive the terminal, or pass for a line of ours.
std::string as_one_line(std::string text) {
  constexpr size_t kShownEnd = 1000;
  if (text.size() > 2 * kShownEnd) text.replace(kShownEnd, text.size() - 2 * kShownEnd, " ... ");
  std::string line;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    const auto byte = [&](size_t k) { return static_cast<unsigned char>(text[at + k]); };
    // UTF-8 has control characters and line breaks of its own.
    const size_t masked = byte(0) < ' ' || byte(0) == 0x7F                           ? 1
                          : byte(0) == 0xC2 && (byte(1) & 0xE0) == 0x80              ? 2
                          : rest.starts_with("\u2028") || rest.starts_with("\u2029") ? 3
                                                                                     : 0;
    line += rest[0] == '\n' ? "\\n" : masked > 0 ? "?" : rest.substr(0, 1);
    if (masked > 1) at += masked - 1;
  }
  return line;
}

}  // namespace

void Console::say_lines(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) say(line);
}

void Console::warn_lines(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line, indent; std::getline(lines, line); indent = "  ") warn(indent + line);
}

void Console::print(std::FILE* stream, std::string line) {
  line = as_one_line(std::move(line));
  line += '\n';
  const std::lock_guard lock(mutex_);
  if (progress_) progress_->clear();
  std::fwrite(line.data(), 1, line.size(), stream);
  std::fflush(stream);
}

void Console::show(const std::string& line, int64_t last_step, int64_t batch_size) {
  const std::lock_guard lock(mutex_);
  if (!progress_) progress_.emplace(hooks::ProgressOptions{last_step, batch_size, out_});
  progress_->show(line);
}

}  // namespace lockstep::vocoder

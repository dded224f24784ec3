#include "output/console.h"

#include <algorithm>

namespace lockstep::vocoder {

void Console::print(std::FILE* stream, std::string line) {
  // File names are the user's data, and must not drive the terminal.
  std::ranges::replace_if(
      line, [](unsigned char c) { return c < ' ' && c != '\n'; }, '?');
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

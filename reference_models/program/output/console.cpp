#include "output/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "text.h"

namespace lockstep::vocoder {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;

void put_text(std::FILE* stream, const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

int64_t terminal_columns(std::FILE* stream) {
  winsize size{};
  return ::ioctl(::fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool can_redraw(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  return ::isatty(::fileno(stream)) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto two_digits = [](int64_t n) { return (n < 10 ? ":0" : ":") + std::to_string(n); };
  return (whole >= 3600 ? std::to_string(whole / 3600) + two_digits(whole / 60 % 60)
                        : std::to_string(whole / 60)) +
         two_digits(whole % 60);
}

Console::Console(std::FILE* out, std::FILE* errors)
    : out_(out), errors_(errors), is_terminal_(can_redraw(out)) {}

Console::~Console() {
  if (!bar_.empty()) std::fputc('\n', out_);
}

void Console::print(std::FILE* stream, std::string line) {
  // File names are the user's data, and must not drive the terminal.
  std::ranges::replace_if(
      line, [](unsigned char c) { return c < ' ' && c != '\n'; }, '?');
  const std::lock_guard lock(mutex_);
  if (!bar_.empty()) draw("");
  put_text(stream, line + '\n');
  if (!bar_.empty()) draw(bar_);
}

void Console::draw(const std::string& bar) {
  put_text(out_, "\r" + bar + "\033[K");
}

void Console::show(const Progress& progress) {
  const std::lock_guard lock(mutex_);
  const bool is_last = progress.step == progress.last_step;
  const double period = is_terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines;
  if (has_shown_ && !is_last && since_shown_.seconds() < period) return;
  has_shown_ = true;
  since_shown_.lap();

  const std::string figures =
      std::to_string(progress.step) + "/" + std::to_string(progress.last_step) + "  loss " +
      fixed(progress.loss, 3) + "  scale " + significant(progress.loss_scale, 8) + "  " +
      fixed(progress.samples_per_second, 1) + " samples/s  " + clock_time(progress.seconds_left) +
      " left";
  if (!is_terminal_) return put_text(out_, "step " + figures + '\n');

  // A line that wraps cannot be redrawn.
  const int64_t columns = terminal_columns(out_) - 1;
  const int64_t width = std::clamp<int64_t>(columns - 66, 4, 30);
  const int64_t done = width * progress.step / progress.last_step;
  bar_ = "[" + std::string(done, '#') + std::string(width - done, '.') + "] " + figures;
  bar_.resize(std::min<int64_t>(std::ssize(bar_), columns));
  draw(bar_);
  if (is_last) {
    put_text(out_, "\n");
    bar_.clear();
  }
}

}  // namespace lockstep::vocoder

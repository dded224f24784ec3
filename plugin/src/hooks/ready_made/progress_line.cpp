#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "hooks/ready_made/log_line.h"

namespace lockstep::hooks {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;

std::int64_t terminal_columns(std::FILE* stream) {
  winsize size{};
  return ::ioctl(::fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool can_redraw(std::FILE* stream) {
  detail::require(stream != nullptr, "a progress line's output is null");
  const char* kind = std::getenv("TERM");
  return ::isatty(::fileno(stream)) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

/// "0:07", "12:34" or "5:06:07".
std::string clock_time(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  const auto two_digits = [](std::int64_t n) { return (n < 10 ? ":0" : ":") + std::to_string(n); };
  return (whole >= 3600 ? std::to_string(whole / 3600) + two_digits(whole / 60 % 60)
                        : std::to_string(whole / 60)) +
         two_digits(whole % 60);
}

/// What matters most comes first, since a narrow terminal cuts off the end.
std::string figures_of(const LogLine& line, const detail::Arrival& first,
                       const ProgressOptions& options) {
  std::ostringstream text;
  text << line.step;
  if (options.last_step > 0) text << '/' << options.last_step;
  const auto put_numbers = [&](bool built_in) {
    for (const auto& [name, value] : line.numbers) {
      if (built_in != (name == "lr" || name == "grad_norm" || name == "loss_scale")) continue;
      if (name != "skipped") {
        text << "  " << name << ' ' << std::setprecision(name == "loss_scale" ? 8 : 4) << value;
      } else if (value != 0) {
        text << "  skipped";
      }
    }
  };
  put_numbers(false);
  if (line.step > first.step) {
    const double speed = line.steps_per_second(first);
    if (line.step <= options.last_step)
      text << "  " << clock_time(static_cast<double>(options.last_step - line.step) / speed)
           << " left";
    const double rate = speed * static_cast<double>(std::max<std::int64_t>(options.batch_size, 1));
    text << "  " << std::fixed << std::setprecision(rate < 10 ? 2 : 1) << rate
         << (options.batch_size > 0 ? " samples/s" : " steps/s") << std::defaultfloat;
  }
  put_numbers(true);
  std::string figures = text.str();
  // Names are the user's text, and must not drive the terminal.
  std::ranges::replace_if(
      figures, [](unsigned char c) { return c < ' '; }, '?');
  return figures;
}

}  // namespace

ProgressLine::ProgressLine(const ProgressOptions& options)
    : options_(options), is_terminal_(can_redraw(options.out)) {}

ProgressLine::~ProgressLine() {
  if (is_drawn_) std::fputc('\n', options_.out);
}

void ProgressLine::put(const std::string& text) const {
  std::fwrite(text.data(), 1, text.size(), options_.out);
  std::fflush(options_.out);
}

void ProgressLine::clear() {
  if (!std::exchange(is_drawn_, false)) return;
  put("\r\033[K");
  shown_.reset();
}

void ProgressLine::show(const std::string& line) {
  const LogLine now(line);
  if (!first_ || now.step <= shown_.value_or(*first_).step) first_.emplace(now);
  const bool is_last = now.step == options_.last_step;
  const double period = is_terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines;
  if (shown_ && !is_last && now.seconds_since(*shown_) < period) return;
  shown_.emplace(now);

  std::string text = figures_of(now, *first_, options_);
  if (!is_terminal_) return put("step " + text + '\n');
  // A line that wraps cannot be redrawn.
  const std::int64_t columns = terminal_columns(options_.out) - 1;
  if (options_.last_step > 0) {
    const std::int64_t width = std::clamp<std::int64_t>(columns - 110, 8, 30);
    const std::int64_t done = width * std::min(now.step, options_.last_step) / options_.last_step;
    text = '[' + std::string(done, '#') + std::string(width - done, '.') + "] " + text;
  }
  if (std::ssize(text) > columns)
    text.resize(std::min<std::size_t>(text.rfind("  ", columns), columns));
  put('\r' + text + (is_last ? "\033[K\n" : "\033[K"));
  is_drawn_ = !is_last;
}

}  // namespace lockstep::hooks

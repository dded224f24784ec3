#include "output/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <sstream>

#include "text.h"

namespace lockstep::vocoder {
namespace {

constexpr std::array<const char*, 3> kColours{"#2563c9", "#e07414", "#17753c"};
constexpr size_t kChartBuckets = 400;

/// Maps the range of the values that it has seen to pixels.
struct Axis {
  double from_pixel, to_pixel;
  double low = std::numeric_limits<double>::infinity();
  double high = -std::numeric_limits<double>::infinity();

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }

  void widen_if_flat() {
    if (high - low > 1e-9 * std::abs(high)) return;
    const double margin = high == 0 ? 1 : std::abs(high) / 2;
    low -= margin;
    high += margin;
  }

  std::string pixel(double value) const {
    return fixed(std::lerp(from_pixel, to_pixel, (value - low) / (high - low)), 1);
  }

  /// Multiples of 1, 2 or 5 times a power of ten.
  std::vector<double> ticks(double least_spacing) const {
    const double rough = std::max((high - low) / 6, least_spacing);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double ratio = rough / power;
    const double spacing = power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
    std::vector<double> values;
    for (auto n = std::llround(std::ceil(low / spacing)); static_cast<double>(n) * spacing <= high;
         ++n) {
      values.push_back(static_cast<double>(n) * spacing);
    }
    return values;
  }
};

/// Keeps the lowest and highest point of each stretch, so that no spike is lost.
std::vector<Point> drawable_points(std::vector<Point> points, bool logarithmic) {
  if (logarithmic) {
    for (Point& point : points) point.value = std::log10(point.value);
  }
  std::erase_if(points, [](const Point& point) { return !std::isfinite(point.value); });
  if (points.size() <= 2 * kChartBuckets) return points;
  std::vector<Point> kept;
  const auto edge = [&](size_t n) { return points.data() + n * points.size() / kChartBuckets; };
  for (size_t n = 0; n < kChartBuckets; ++n) {
    const auto [low, high] = std::ranges::minmax_element(edge(n), edge(n + 1), {}, &Point::value);
    kept.push_back(*std::min(low, high));
    kept.push_back(*std::max(low, high));
  }
  return kept;
}

}  // namespace

std::string chart_html(const Chart& chart) {
  Axis x{52, 380};
  Axis y{160, 8};
  std::vector<std::vector<Point>> drawn;
  for (const Series& series : chart.series) {
    for (const Point& point :
         drawn.emplace_back(drawable_points(series.points, chart.logarithmic))) {
      x.include(point.step);
      y.include(point.value);
    }
  }
  if (x.low > x.high) return "<p>Nothing to draw.</p>";
  x.widen_if_flat();
  y.widen_if_flat();
  if (chart.logarithmic) {
    y.low = std::floor(y.low);
    y.high = std::ceil(y.high);
  }

  std::ostringstream html;
  html << "<svg viewBox='0 0 400 182' role='img' aria-label='" << escape_html(chart.title) << "'>";
  for (const double tick : y.ticks(chart.logarithmic ? 1 : 0)) {
    html << "<path stroke='#e4e8ef' d='M" << x.from_pixel << ' ' << y.pixel(tick) << 'H'
         << x.to_pixel << "'/><text x='46' dy='4' text-anchor='end' y='" << y.pixel(tick) << "'>"
         << significant(chart.logarithmic ? std::pow(10, tick) : tick, 5) << "</text>";
  }
  for (const double tick : x.ticks(1)) {
    html << "<text y='177' text-anchor='middle' x='" << x.pixel(tick) << "'>" << fixed(tick, 0)
         << "</text>";
  }
  std::ostringstream legend;
  for (size_t n = 0; n < drawn.size(); ++n) {
    if (drawn[n].empty()) continue;
    const char* colour = kColours[n % kColours.size()];
    // A segment of no length with round caps is a dot.
    const bool dots = chart.series[n].dots || drawn[n].size() == 1;
    html << "<path fill='none' stroke-linecap='round' stroke-linejoin='round' stroke='" << colour
         << "' stroke-width='" << (dots ? 6 : 1.3) << "' d='";
    for (const Point& point : drawn[n]) {
      html << (dots || &point == drawn[n].data() ? 'M' : 'L') << x.pixel(point.step) << ' '
           << y.pixel(point.value) << (dots ? "h0" : "");
    }
    html << "'/>";
    legend << "<span><b style='color:" << colour << "'>" << (dots ? "&#9679;" : "&#9473;")
           << "</b> " << escape_html(chart.series[n].name) << "</span>";
  }
  html << "</svg><div class='legend'>" << legend.str() << "</div>";
  return html.str();
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : valid_utf8(text)) {
    if (std::string_view("&<>\"'").find(c) == std::string_view::npos) {
      escaped += c;
    } else {
      escaped.append("&#").append(std::to_string(c)).append(";");
    }
  }
  return escaped;
}

}  // namespace lockstep::vocoder

#pragma once

#include <string>
#include <vector>

namespace lockstep::vocoder {

struct Point {
  double step, value;
};

struct Series {
  std::string name;
  /// In order of step. Values that cannot be drawn are left out.
  std::vector<Point> points{};
  /// Dots instead of a line.
  bool dots = false;
};

struct Chart {
  std::string title;
  std::vector<Series> series;
  bool logarithmic = false;
};

/// An SVG plot over steps, with its legend. Its size is bounded however long the series are.
std::string chart_html(const Chart& chart);

std::string escape_html(std::string_view text);

}  // namespace lockstep::vocoder

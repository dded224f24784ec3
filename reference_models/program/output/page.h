#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "checks.h"
#include "output/chart.h"
#include "text.h"

namespace lockstep::vocoder {

using Facts = std::vector<std::pair<std::string, std::string>>;

/// An HTML page of cards that needs no script and no other file. All text given to it is escaped.
class Page {
 public:
  Page(const std::string& title, const std::string& subtitle);

  /// A row of large figures with their labels.
  void add_headline(const Facts& figures);
  void add_checks(const std::vector<Check>& checks);
  void add_chart(const Chart& chart);
  /// Bars for parts of a whole.
  void add_shares(const std::string& title,
                  const std::vector<std::pair<std::string, double>>& milliseconds);
  /// A spectrogram with a player. `mel` is [bands, frames], from 0 for silence to 1 for loud.
  void add_sound(const std::string& title, const at::Tensor& mel, const fs::path& wav);
  void add_facts(const std::string& title, const Facts& facts);

  void write(const fs::path& path) const;
  /// Whether `file` is a page of this title.
  static bool has_title(const fs::path& file, const std::string& title);

 private:
  void add_card(const std::string& title, const std::string& html, const std::string& kind = "");

  std::string html_;
};

}  // namespace lockstep::vocoder

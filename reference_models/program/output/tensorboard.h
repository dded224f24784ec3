#pragma once

#include <fstream>
#include <utility>
#include <vector>

#include "text.h"

namespace lockstep::vocoder {

using Scalars = std::vector<std::pair<std::string, double>>;

/// Writes scalars as a TensorBoard event file.
class EventWriter {
 public:
  /// Starts a new file in `folder`. TensorBoard drops what older files hold from `first_step` on.
  EventWriter(const fs::path& folder, int64_t first_step);

  void add(int64_t step, const Scalars& scalars);

 private:
  void write_event(int64_t step, const std::string& fields);

  fs::path path_;
  std::ofstream file_;
};

/// The Castagnoli checksum that frames each record.
uint32_t crc32c(std::string_view bytes);

}  // namespace lockstep::vocoder

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep::detail {

/// The copy of a Snapshot's memory that a background save writes, which is kept for the next. The
/// loop waits only for copy(), so whatever else can be left to the writer's thread is.
class Staging {
 public:
  explicit Staging(c10::Device device) : device_(device) {}

  /// How many more bytes than it holds copy() would take.
  std::int64_t growth_for(const std::vector<at::Tensor>& memory) const;
  /// Copies from a GPU are only queued.
  void copy(const std::vector<at::Tensor>& memory);
  /// A 1-D view for each of those.
  std::vector<at::Tensor> copies() const;
  void release() { blocks_.clear(); }

 private:
  struct Place {
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    std::size_t block = 0;
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  at::Tensor view_of(const Place& place) const;

  c10::Device device_;
  std::vector<at::Tensor> blocks_;
  std::vector<Place> places_;
};

}  // namespace lockstep::detail

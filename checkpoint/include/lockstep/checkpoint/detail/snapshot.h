#pragma once

#include <ATen/core/DimVector.h>
#include <lockstep/checkpoint/detail/source.h>

#include <span>
#include <vector>

namespace lockstep::detail {

/// What one rank has to write of a state. It points to the live memory, in the form in which that
/// is held, until a background save puts copies in its place.
struct Snapshot {
  /// Gives a run of an item's values from its memory.
  using Decode = at::Tensor (*)(std::span<const at::Tensor> memory, int variant, std::int64_t first,
                                std::int64_t count);
  struct Item {
    std::string name{};
    c10::ScalarType dtype{};
    at::DimVector sizes{};
    at::DimVector strides{};
    /// Other ranks have the elements outside this run, which is in memory order.
    bool split = false;
    std::int64_t first = 0;
    std::int64_t count = 0;
    /// Where its tensors start in `memory`. Without `decode` there is one, with its values.
    std::size_t memory = 0;
    Decode decode = nullptr;
    int variant = 0;
    /// It is a weight that must not be written once is_ruined().
    bool guarded = false;
    bool frozen = false;
  };

  /// Throws CheckpointError for a tensor that no file can hold.
  Item& add(std::string name, const at::Tensor& tensor);
  void add(const std::string& prefix, const StateDict& state);

  /// 1-D and on the CPU. `first` counts from the start of the item's own run.
  at::Tensor read(const Item& item, std::int64_t first, std::int64_t count) const;
  /// A contiguous CPU copy of an item that is not split.
  at::Tensor whole(const Item& item) const;

  std::vector<Item> items;
  /// Each is dense.
  std::vector<at::Tensor> memory;
  std::map<std::string, std::string> values;
  /// For the header of model.safetensors.
  std::map<std::string, std::string> metadata;
  /// SaveOptions::link_frozen.
  bool link_frozen = false;
};

/// Whether it has a NaN or +inf. Masks hold -inf on purpose.
bool is_ruined(const at::Tensor& weights);

}  // namespace lockstep::detail

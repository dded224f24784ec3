#pragma once

#include <lockstep/core/scope.h>
#include <lockstep/training/detail/parameters.h>

#include <list>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Other values that stand in the models for a while, such as their average. The scopes may outlive
/// this, which gives the trained values back when it is destroyed.
class WeightSwaps {
 public:
  /// Parameters, and a value for each.
  using Values = std::vector<std::pair<at::Tensor, at::Tensor>>;
  /// By name, since a script may put another tensor in a buffer's place.
  using Buffers = std::map<std::string, at::Tensor>;

  explicit WeightSwaps(const Parameters& parameters) : parameters_(parameters) {}
  ~WeightSwaps() { take_out(); }
  WeightSwaps(const WeightSwaps&) = delete;
  WeightSwaps& operator=(const WeightSwaps&) = delete;

  /// At the scope's end all buffers are as before, and not only these.
  Scope swap_in(Values values, Buffers buffers);
  /// The models hold their trained values until the scope ends.
  Scope suspend();
  /// While suspended. What was computed inside the swaps is of other weights than those now loaded.
  void forget_buffers();

  /// What the swaps themselves have added to the sum of the parameters' stamps.
  std::uint64_t stamps() const { return stamps_; }
  bool active() const { return !swaps_.empty() && suspended_ == 0; }

 private:
  struct Swap {
    Values values;
    Buffers buffers;
    /// All buffers as this swap left them, when it was last taken out.
    Buffers computed{};
  };

  Scope undo(std::function<void()> change);
  Buffers read_buffers() const;
  void write_buffers(const Buffers& values, bool any_shape) const;
  void write(const at::Tensor& parameter, const at::Tensor& value);
  void take_out();
  void put_in();

  const Parameters& parameters_;
  std::list<Swap> swaps_;
  int suspended_ = 0;
  std::uint64_t stamps_ = 0;
  /// Set while the swaps are in the models.
  std::optional<Swap> trained_;
  std::shared_ptr<void> alive_ = std::make_shared<bool>();
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/core/models.h>

#include <functional>
#include <vector>

namespace lockstep::detail {

/// An Optimizer whose step is the plugin's.
///
/// param_groups() is not virtual, so it holds copies of the real groups. A trainer may change
/// options, replace tensors or add groups on either side, and synchronize() carries that over to
/// the other.
class StandIn : public torch::optim::Optimizer {
 public:
  /// `step` gets a closure only if the optimizer needs one. `rest` runs the last step's hooks,
  /// which may change what is saved or loaded.
  StandIn(Optimizers real, std::function<at::Tensor(const LossClosure&)> step,
          std::function<void()> rest);

  void synchronize();

  at::Tensor step(LossClosure closure) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  /// Which real group one of ours is, and what both had when last compared.
  struct Pairing {
    std::size_t optimizer;
    std::size_t group;
    std::vector<double> agreed;
    std::vector<at::Tensor> tensors;
  };

  torch::optim::Optimizer& only_real() const;

  Optimizers real_;
  std::function<at::Tensor(const LossClosure&)> step_;
  std::function<void()> rest_;
  std::vector<Pairing> pairings_;
};

}  // namespace lockstep::detail

#pragma once

#include <c10/util/intrusive_ptr.h>

#include <optional>
#include <vector>

#include "joined_weights.h"

namespace lockstep::reference_models::detail {

/// The non-causal WaveNet in both models' couplings, with "same" padding:
///
///   h = front(x)
///   for layer n:  u = tanh(filter) * sigmoid(gate), the halves of hidden(h) + condition(c)
///                 h = (h + residual(u)) * residual_scale
///   y = output(final(the sum of skip(u) over the layers))
///
/// It is one autograd node, which can be differentiated once. The condition of all layers is one
/// product, and so is the sum of the skips.
class GatedNetwork {
 public:
  struct Layer {
    /// Stacked, the filter's rows first. Layer n has dilation 2^n.
    std::vector<Rows> hidden;
    Rows skip;
    /// Nothing reads the last layer's h, so it has none.
    std::optional<Rows> residual;
  };
  struct Parts {
    Conv front{};
    std::vector<Layer> layers{};
    /// Stacked: for each layer, the filter's rows and then the gate's.
    std::vector<Rows> condition{};
    double residual_scale = 1;
    /// With this, a ReLU follows `front`, the sum and `final`.
    std::optional<Conv> final{};
    Conv output{};
  };

  explicit GatedNetwork(const Parts& parts);
  GatedNetwork(GatedNetwork&&) noexcept;
  ~GatedNetwork();

  /// Takes and gives signals in the likelihood's type. The layers run in that of `condition`, but
  /// not `output`: its log-scales add straight into the loss.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& condition) const;

  const at::Tensor& any_weight() const { return any_weight_; }

  struct Plan;

 private:
  c10::intrusive_ptr<Plan> plan_;
  at::Tensor any_weight_;
};

}  // namespace lockstep::reference_models::detail

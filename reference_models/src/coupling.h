#pragma once

#include <span>

#include "gated_network.h"

namespace lockstep::reference_models::detail {

/// ActNorm, if it has parameters. Then an affine coupling: one half of the channels is kept, and
/// from it the network gives the other half a log scale and a shift.
struct Coupling {
  const GatedNetwork* network;
  /// The first of the condition's channels that the network reads.
  int64_t first_condition = 0;
  /// scale * (x + loc), with one element for each channel.
  at::Tensor loc{}, scale{};
};

struct CouplingForm {
  /// (x - shift) * exp(-log_scale) rather than x * exp(log_scale) + shift.
  bool inverse = false;
  /// The order of the halves of the network's output, of x, and of the result.
  bool log_scale_first = false;
  bool keeps_first = true;
  bool swaps = false;
};

struct Coupled {
  at::Tensor signal;
  /// The condition again, for the next call. Its gradient passes back along that chain, and each
  /// call adds to it in place, so whatever else reads it must give it a gradient of its own.
  at::Tensor condition;
  /// Terms of the log-determinant: for each coupling, as many for each channel of a half.
  at::Tensor logdet;
};

/// Applies couplings of one shape in turn, as one autograd node that can be differentiated once.
/// Takes signals (see Note [Channel-major signals]): x in fp32 or fp64, and the condition in the
/// type in which the networks run.
Coupled couple(std::span<const Coupling> couplings, const at::Tensor& x,
               const at::Tensor& condition, CouplingForm form);

inline Coupled couple(const GatedNetwork& network, const at::Tensor& x, const at::Tensor& condition,
                      CouplingForm form, int64_t first_condition = 0) {
  return couple(std::array{Coupling{&network, first_condition}}, x, condition, form);
}

/// The same for a likelihood, whose backward may compute it again.
Coupled couple_for_loss(bool recomputes, const std::vector<Coupling>& couplings,
                        const at::Tensor& x, const at::Tensor& condition, CouplingForm form);

/// Whether couplings on `x` are better given to one call than to a call each. One call has fewer
/// launches, but holds more memory, and its gradients are all ready only at its end.
bool couples_together(const at::Tensor& x);

}  // namespace lockstep::reference_models::detail

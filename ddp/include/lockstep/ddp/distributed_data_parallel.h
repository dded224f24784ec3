#pragma once

#include <lockstep/ddp/options.h>
#include <lockstep/ddp/world.h>
#include <lockstep/kernels/training.h>

#include <cstdint>
#include <memory>

namespace lockstep::ddp {

/// Data parallelism without mixed precision, for any autograd graph. The model is not wrapped, and
/// the optimizer takes its own step. Both outlive every call.
///
/// Collective calls throw what World's do. The members mean what Plugin's of the same name mean.
class DistributedDataParallel {
 public:
  /// Collective. Checks that the ranks agree, or throws DivergenceError, and gives all of them rank
  /// 0's parameters and buffers. One in every `accumulation_steps` calls of step() updates.
  DistributedDataParallel(const World& world, torch::nn::Module& model,
                          torch::optim::Optimizer& optimizer, const Options& options = {},
                          std::int64_t accumulation_steps = 1, const CallSite& site = {});
  /// The same for models and optimizers that share a loss.
  DistributedDataParallel(const World& world, const Models& models, const Optimizers& optimizers,
                          const Options& options = {}, std::int64_t accumulation_steps = 1,
                          const CallSite& site = {});
  ~DistributedDataParallel();
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;

  /// Collective. Runs `work` on rank 0, and gives all ranks its parameters and buffers.
  void initialize(const std::function<void()>& work, const CallSite& site = {});

  /// Runs backward and averages the gradients. Ranks may call it any number of times in a step.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {},
                const CallSite& site = {});

  /// Keeps each backward in the scope on this rank.
  Scope no_sync();

  /// Collective, idempotent. After it the gradients are final and free to edit.
  bool finalize_gradients(const CallSite& site = {});

  /// Collective. Finalizes, steps the optimizers and clears the gradients. Returns whether it
  /// updated, which it does not while accumulating, or without a sample on any rank. It does not
  /// look for non-finite gradients.
  bool step(const CallSite& site = {});
  /// Collective. Takes the step now, with however many micro-batches have been accumulated.
  bool flush(const CallSite& site = {});

  /// Collective. World::join(), then compares the replicas.
  void join(const CallSite& site = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::ddp

#pragma once

#include <ATen/core/Tensor.h>
#include <lockstep/kernels/detail/segment.h>

#include <functional>
#include <memory>
#include <span>

namespace lockstep::kernels {

/// Throws UsageError for a dtype that the kernels do not take.
Type type_of(c10::ScalarType dtype);

/// Sums a tensor over the ranks.
using AddUp = std::function<void(const at::Tensor&)>;

/// The two passes from gradients to new weights, on one device.
///
/// Results have the same bits for any thread count and instruction set. On CUDA each call queues a
/// fixed number of launches on the current stream and does not wait; it copies the table first. A
/// GPU sums norms in another order than a CPU.
class Passes {
 public:
  explicit Passes(c10::Device device);
  ~Passes();
  Passes(const Passes&) = delete;
  Passes& operator=(const Passes&) = delete;

  /// A Status, as a 1-D fp64 tensor on the device. Callers may write to it.
  const at::Tensor& status() const;

  /// Pass 1: reads `grad` of each segment, and writes the status. With `add_up`, other ranks have
  /// the rest of each parameter, as for update(), and the result does not depend on the cuts.
  void measure(std::span<const Segment> segments, const Decision& decision,
               const AddUp& add_up = {});

  /// Pass 2, which does nothing after an overflow: multiplies each gradient by the status's
  /// multiplier, clamps it to +-`clip_value`, and updates state, master and weight. Where a weight
  /// is not its rounded fp32 master the host has written to it, and it replaces the master first.
  ///
  /// Rules that need norms get a pass before that, which only reads. Their segments start at a
  /// chunk of their parameter. If other ranks have the rest, `add_up` must sum its argument over
  /// all of them, and all list the same such segments, empty or not.
  void update(std::span<const Segment> segments, std::span<const Recipe> recipes, double clip_value,
              const AddUp& add_up = {});

  /// Writes the gradient that `update` would use to `weight`, also after an overflow. `weight` is
  /// `grad` itself, or fp32 for a half gradient.
  void rescale(std::span<const Segment> segments, double clip_value);

  /// The L2 norm of each segment's `grad` as stored: fp64, on the device.
  at::Tensor norms(std::span<const Segment> segments);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Each of these is one launch, however long its table. Rows write to different memory.
void blend(std::span<const Flow> flows, const Blend& how, c10::Device device);
void copy(std::span<const Copy> copies, c10::Device device);

/// Turns a segment's remainders and coded moments into fp32, or the reverse, in one launch. Values
/// that came from those forms go back unchanged.
void recode(const Segment& segment, const Recoding& plain, c10::Device device);

/// The CPU's targets are baseline, AVX2 and AVX-512. This processor runs so many of them, and the
/// kernels use the one with this number.
std::size_t supported_targets();
std::size_t preferred_target();

/// One int64 for each tensor, on their device, that depends on the bytes and their positions.
/// Tensors are non-overlapping and dense, and of any dtype.
at::Tensor checksums(std::span<const at::Tensor> tensors, c10::Device device);
at::Tensor checksums_of(const std::vector<std::span<std::byte>>& buffers, c10::Device device);

}  // namespace lockstep::kernels

#include "shares/share_sum.h"

#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/passes.h>

#include "fold.h"

namespace lockstep::detail {

void ShareSum::add(std::optional<std::int64_t> turn, bool is_last,
                   const std::exception_ptr& failure) {
  agree(turn, failure);
  const c10::AutoGradMode no_grad(false);
  // Even zeros from the others would change a sum, from -0 to 0.
  const std::int64_t left = work_.config.options.shares - turn.value_or(0) * channel_.size();
  const auto ranks = static_cast<int>(std::min<std::int64_t>(left, channel_.size()));
  try {
    if (work_.layout.folds()) {
      for (const Layout::Bucket& bucket : work_.layout.buckets())
        Fold(channel_, work_, bucket.members, turn > 0).finish(ranks);
    } else {
      add_whole(turn == 0, is_last, ranks);
    }
  } catch (...) {
    if (channel_.size() == 1) throw;
    channel_.break_off();
  }
  if (is_last) return work_.gradients.end_round(present_);
  for (const std::size_t i : work_.layout.managed()) work_.gradients.drop(i);
}

/// If it throws, it does so on all ranks.
void ShareSum::agree(std::optional<std::int64_t> turn, const std::exception_ptr& failure) {
  const std::size_t count = work_.parameters.size();
  std::vector<std::int64_t> message(count);
  for (const std::size_t i : work_.layout.managed())
    message[i] = work_.gradients.slot(i).present() ? 1 : 0;
  const std::int64_t own = turn.value_or(-1);
  message.insert(message.end(), {failure ? 1 : 0, own, own * own});
  channel_.reduce_numbers(message, ReduceOp::sum);

  const bool has_sums =
      std::exchange(forward_sums_, channel_.forward_sums) != channel_.forward_sums;
  if (message[count] > 0) {
    const auto error = channel_.blame(failure, "backward threw",
                                      "this step's gradients were discarded on all ranks");
    std::rethrow_exception(failure ? failure : std::make_exception_ptr(error.value()));
  }
  require(
      message[count + 1] * message[count + 1] == message[count + 2] * channel_.size(),
      "the ranks are not in the same micro-batch. With shares, each calls step() for every one, "
      "also where it has no data, and none can run out early and join()");
  require(!has_sums,
          "SyncBatchNorm and all_gather_with_grad() mix the shares that run at the same time, so "
          "their result depends on the number of ranks; use BatchNorm, or leave shares at 0");
  if (own == 0) {
    if (std::exchange(layout_, work_.layout.hash()) != work_.layout.hash()) sums_.clear();
    present_.assign(count, 0);
  }
  require(layout_ == work_.layout.hash() && present_.size() == count,
          "parameters were unfrozen, added or replaced between the shares of one step; do that "
          "between steps");
  for (std::size_t i = 0; i < count; ++i) present_[i] += message[i];
}

/// A window at a time, straight from the gradients' buffers and back into them.
void ShareSum::add_whole(bool is_first, bool is_last, int ranks) {
  work_.gradients.gather();
  work_.gradients.zero_absent();
  const c10::InferenceMode ordinary(false);
  const std::vector<at::Tensor>& buffers = work_.gradients.buffers();
  const int size = channel_.size();
  sums_.resize(buffers.size());
  for (std::size_t b = 0; b < buffers.size(); ++b) {
    const at::Tensor& buffer = buffers[b];
    const std::int64_t kept = buffer.numel() / size;
    if (!sums_[b].defined()) sums_[b] = buffer.new_empty({kept});
    const std::int64_t width = buffer.element_size();
    const std::int64_t most = padded(work_.layout.options().bucket_bytes / width / size + 1);
    const auto type = kernels::type_of(buffer.scalar_type());
    for (std::int64_t done = 0; done < kept; done += most) {
      const std::int64_t length = std::min(most, kept - done);
      const at::Tensor window = buffer.narrow(0, done * size, length * size);
      const at::Tensor sum = sums_[b].narrow(0, done, length);
      const at::Tensor pieces = size == 1 ? window : window.new_empty(window.sizes());
      if (size > 1) {
        channel_.wait(channel_.start_all_to_all(bytes_of(pieces), bytes_of(window),
                                                std::vector(size, length * width)));
      }
      add_in_order({{pieces.data_ptr(), is_first ? nullptr : sum.data_ptr(), sum.data_ptr(), length,
                     type, type, type}},
                   ranks, length * width, buffer.device());
      if (is_last) channel_.all_gather(window, sum);
    }
  }
}

}  // namespace lockstep::detail

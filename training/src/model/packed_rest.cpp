#include <ATen/TensorOperators.h>
#include <lockstep/training/detail/model/packed_rest.h>

namespace lockstep::detail {

PackedRest::PackedRest(const at::Tensor& values, const at::Tensor& half) {
  const at::Tensor steps = values.view(c10::kInt) - half.to(c10::kFloat).view(c10::kInt);
  steps_ = steps.to(c10::kShort);
  places_ = steps_.ne(steps).nonzero().flatten();
  outliers_ = values.index_select(0, places_);
}

at::Tensor PackedRest::unpack(const at::Tensor& half, std::int64_t first) const {
  const std::int64_t count = half.numel();
  // A spare element takes the outliers of other runs, since picking ours would wait for the device.
  const at::Tensor padded = half.new_empty({count + 1}, c10::kFloat);
  const at::Tensor values = padded.narrow(0, 0, count).copy_(half);
  values.view(c10::kInt).add_(steps_.narrow(0, first, count));
  padded.index_put_({(places_ - first).clamp_(-1, count)}, outliers_);
  return values.where(values.to(c10::kHalf) == half, half.to(c10::kFloat));
}

}  // namespace lockstep::detail

#include <ATen/TensorOperators.h>
#include <lockstep/training/detail/model/packed_rest.h>

namespace lockstep::detail {

PackedRest PackedRest::of(const at::Tensor& values, const at::Tensor& half) {
  const at::Tensor exact = values.view(c10::kInt) - half.to(c10::kFloat).view(c10::kInt);
  const at::Tensor steps = exact.to(c10::kShort);
  const at::Tensor places = steps.ne(exact).nonzero().flatten();
  return {steps, places, values.index_select(0, places)};
}

at::Tensor PackedRest::unpack(const at::Tensor& half, std::int64_t first) const {
  const std::int64_t count = half.numel();
  // A spare element takes the outliers of other runs, since picking ours would wait for the device.
  const at::Tensor padded = half.new_empty({count + 1}, c10::kFloat);
  const at::Tensor values = padded.narrow(0, 0, count).copy_(half);
  values.view(c10::kInt).add_(steps.narrow(0, first, count));
  padded.index_put_({(places - first).clamp_(-1, count)}, outliers);
  return values.where(values.to(c10::kHalf) == half, half.to(c10::kFloat));
}

}  // namespace lockstep::detail

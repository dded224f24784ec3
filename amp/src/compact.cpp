#include "compact.h"

#include <lockstep/kernels/detail/passes.h>

namespace lockstep::amp::detail {
namespace {

void recode_master(const at::Tensor& weight, const at::Tensor& remainder, const at::Tensor& master,
                   bool packs) {
  kernels::recode({.weight = weight.data_ptr(),
                   .master = remainder.data_ptr(),
                   .size = master.numel(),
                   .weight_type = kernels::Type::bf16,
                   .remainder = true},
                  {.packs = packs, .master = master.data_ptr<float>()}, master.device());
}

void recode_moments(const std::array<at::Tensor, 3>& codes, const std::array<at::Tensor, 3>& values,
                    std::int64_t size, bool packs) {
  kernels::Segment segment{.size = size, .coded = true};
  kernels::Recoding plain{.packs = packs};
  for (std::size_t m = 0; m < codes.size(); ++m) {
    if (codes[m].defined()) segment.state[m] = codes[m].data_ptr();
    if (values[m].defined()) plain.moments[m] = values[m].data_ptr<float>();
  }
  kernels::recode(segment, plain, codes[0].device());
}

}  // namespace

at::Tensor join_master(const at::Tensor& weight, const at::Tensor& remainder) {
  at::Tensor master = weight.new_empty(weight.sizes(), c10::kFloat);
  recode_master(weight, remainder, master, false);
  return master;
}

std::pair<at::Tensor, at::Tensor> split_master(const at::Tensor& master) {
  std::pair parts{master.new_empty(master.sizes(), c10::kBFloat16),
                  master.new_empty(master.sizes(), c10::kShort)};
  recode_master(parts.first, parts.second, master, true);
  return parts;
}

at::Tensor decode_moment(const std::array<at::Tensor, 3>& codes, int moment, std::int64_t size) {
  std::array<at::Tensor, 3> values;
  values[moment] = codes[moment].new_empty({size}, c10::kFloat);
  recode_moments(codes, values, size, false);
  return values[moment];
}

void encode_moments(const std::array<at::Tensor, 3>& values,
                    const std::array<at::Tensor, 3>& codes) {
  recode_moments(codes, values, values[0].numel(), true);
}

}  // namespace lockstep::amp::detail

#include <lockstep/amp/detail/compact.h>

#include <ATen/ops/cat.h>
#include <lockstep/kernels/detail/passes.h>

namespace lockstep::amp::detail {
namespace {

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

/// A run's codes, and its blocks' headers. Joined, they are a coded moment of their own.
std::array<at::Tensor, 2> parts_of_run(const at::Tensor& codes, std::int64_t first,
                                       std::int64_t count) {
  using kernels::kBlockSize;
  const std::int64_t blocks = (count + kBlockSize - 1) / kBlockSize;
  const std::int64_t headers = codes.numel() / kernels::coded_bytes(1) * kBlockSize;
  return {codes.narrow(0, first, blocks * kBlockSize),
          codes.narrow(0, headers + 2 * first / kBlockSize, 2 * blocks)};
}

}  // namespace

at::Tensor decode_moment(const std::array<at::Tensor, 3>& codes, int moment, std::int64_t first,
                         std::int64_t count) {
  std::array<at::Tensor, 3> run = codes;
  for (at::Tensor& one : run) {
    if (one.defined() && one.numel() != kernels::coded_bytes(count))
      one = at::cat(parts_of_run(one, first, count));
  }
  std::array<at::Tensor, 3> values;
  values[moment] = codes[moment].new_empty({count}, c10::kFloat);
  recode_moments(run, values, count, false);
  return values[moment];
}

void encode_moments(const std::array<at::Tensor, 3>& values, std::int64_t first,
                    const std::array<at::Tensor, 3>& codes) {
  const std::int64_t count = values[0].numel();
  if (codes[0].numel() == kernels::coded_bytes(count))
    return recode_moments(codes, values, count, true);
  std::array<at::Tensor, 3> run;
  for (std::size_t m = 0; m < run.size(); ++m) {
    if (codes[m].defined()) run[m] = codes[m].new_zeros({kernels::coded_bytes(count)});
  }
  recode_moments(run, values, count, true);
  for (std::size_t m = 0; m < run.size(); ++m) {
    if (!codes[m].defined()) continue;
    const auto from = parts_of_run(run[m], 0, count);
    const auto to = parts_of_run(codes[m], first, count);
    for (std::size_t k = 0; k < to.size(); ++k) to[k].copy_(from[k]);
  }
}

}  // namespace lockstep::amp::detail

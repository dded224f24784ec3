#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>

#include <cmath>

#include "matrix_product.h"
#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

class Products final : public Workload {
 public:
  explicit Products(const Job& job)
      : side_(std::llround(std::sqrt(job.elements))),
        matrix_(at::randn({side_, side_}, job.device).to(job.half ? at::kBFloat16 : at::kFloat)) {}

  /// By the faster of LibTorch's own choice of library and the models'.
  Sample sample() override {
    const double start = now(matrix_.device());
    at::mm(matrix_, matrix_);
    const double middle = now(matrix_.device());
    reference_models::detail::matrix_product(matrix_, matrix_);
    const double seconds = std::min(middle - start, now(matrix_.device()) - middle);
    return {{"seconds", seconds}, {"flops_per_second", 2 * std::pow(side_, 3) / seconds}};
  }

 private:
  std::int64_t side_;
  at::Tensor matrix_;
};

}  // namespace

std::unique_ptr<Workload> make_products(const Job& job) {
  return std::make_unique<Products>(job);
}

}  // namespace lockstep::benchmarks

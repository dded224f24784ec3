#include "checks.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "text.h"

namespace lockstep::vocoder {

bool all_passed(const std::vector<Check>& checks) {
  return std::ranges::all_of(checks, &Check::passed);
}

std::string check_table(const std::vector<Check>& checks) {
  int width = 0;
  for (const Check& check : checks) width = std::max(width, static_cast<int>(check.name.size()));
  std::ostringstream table;
  const auto row = [&](const auto& name, const auto& difference, const auto& tolerance) {
    table << std::left << std::setw(width) << name << std::right << std::setw(12) << difference
          << std::setw(11) << tolerance;
  };
  row("", "difference", "tolerance");
  for (const Check& check : checks) {
    table << '\n';
    row(check.name, significant(check.difference, 2), significant(check.tolerance, 2));
    table << (check.passed() ? "  ok" : "  FAILED");
    if (!check.remark.empty()) table << "  (" << check.remark << ')';
  }
  return table.str() + '\n';
}

double worse(double a, double b) {
  return std::isnan(a) || a > b ? a : b;
}

void RelativeError::add(const at::Tensor& actual, const at::Tensor& expected) {
  if (!actual.defined() && !expected.defined()) return;
  const auto exact = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.detach().to(at::kCPU, at::kDouble).flatten()
                            : at::zeros({1}, at::kDouble);
  };
  const auto wanted = exact(expected);
  difference_ += (exact(actual) - wanted).square().sum().item<double>();
  expected_ += wanted.square().sum().item<double>();
}

double RelativeError::value() const {
  return difference_ == 0 ? 0 : std::sqrt(difference_ / expected_);
}

double RelativeError::absolute() const {
  return std::sqrt(difference_);
}

double RelativeError::expected_norm() const {
  return std::sqrt(expected_);
}

double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  RelativeError error;
  error.add(actual, expected);
  return error.value();
}

}  // namespace lockstep::vocoder

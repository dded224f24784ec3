#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace lockstep::vocoder {

/// A measured difference beside its tolerance.
struct Check {
  std::string name;
  double difference = 0;
  double tolerance = 0;
  std::string remark{};

  /// False for NaN.
  bool passed() const { return difference <= tolerance; }
};

bool all_passed(const std::vector<Check>& checks);
std::string check_table(const std::vector<Check>& checks);

/// The larger of the two, or NaN if either is.
double worse(double a, double b);

/// The relative L2 difference of a list of tensors, taken as one vector.
class RelativeError {
 public:
  /// An undefined tensor counts as zeros.
  void add(const at::Tensor& actual, const at::Tensor& expected);

  double value() const;
  double absolute() const;
  double expected_norm() const;

 private:
  double difference_ = 0, expected_ = 0;
};

double relative_error(const at::Tensor& actual, const at::Tensor& expected);

}  // namespace lockstep::vocoder

#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace lockstep {

/// Named tensors and named text: what a weights file or a checkpoint holds. Names and values are
/// UTF-8; binary data belongs in a tensor of bytes.
struct StateDict {
  std::map<std::string, at::Tensor> tensors{};
  std::map<std::string, std::string> values{};
};

}  // namespace lockstep

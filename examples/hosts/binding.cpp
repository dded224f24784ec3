#include "binding.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <torch/version.h>

#include <chrono>

namespace {

struct Model {
  std::vector<at::Tensor> tensors;
  at::Tensor inputs, loss;
};

/// Never destroyed, since LibTorch may be gone by then.
Model& model() {
  static auto* const one = new Model();
  return *one;
}

}  // namespace

const char* binding_version() {
  return TORCH_VERSION;
}

void binding_start(int gpu) {
  const auto device =
      gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
  at::manual_seed(0);
  const auto draw = [&](at::IntArrayRef shape) { return (at::randn(shape) / 16).to(device); };
  model().tensors = {draw({256, 1024}).requires_grad_(), draw({1024, 256}).requires_grad_(),
                     draw({256}).requires_grad_(), draw({256})};
  model().inputs = draw({1000, 256}) * 16;
}

const void* binding_tensor(int number) {
  return &model().tensors.at(number);
}

const void* binding_loss(const int64_t* items, int64_t count) {
  auto& [tensors, inputs, loss] = model();
  const at::Tensor x =
      inputs.index_select(0, at::tensor(at::IntArrayRef(items, count)).to(inputs.device()));
  tensors[3].lerp_(x.mean(0), 0.1);
  const at::Tensor hidden = at::dropout(x.mm(tensors[0]).relu(), 0.1, true);
  loss = at::mse_loss(hidden.mm(tensors[1]) + tensors[2], x);
  return &loss;
}

double binding_value(const void* tensor) {
  return static_cast<const at::Tensor*>(tensor)->item<double>();
}

double binding_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

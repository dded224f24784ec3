#pragma once

#include <lockstep/core/models.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace lockstep::detail {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  /// Further names of a tied tensor.
  std::vector<std::string> aliases{};
  /// Held directly by a module whose type name ends in Norm or NormNd.
  bool in_norm_layer = false;
  /// The optimizer that has this parameter, or -1.
  int optimizer = -1;
  /// Its group, once for each time that it is listed. torch::optim updates it that often a step.
  std::vector<std::size_t> groups{};

  bool is_trained() const { return optimizer >= 0 && tensor.requires_grad(); }
};

inline std::vector<at::Tensor> tensors_of(const std::vector<NamedTensor>& entries) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(entries.size());
  for (const auto& entry : entries) tensors.push_back(entry.tensor);
  return tensors;
}

/// The host's parameters and buffers, each once. Indices never change: what appears later is
/// appended.
class Parameters {
 public:
  /// Throws UsageError for what cannot be trained.
  Parameters(Models models, Optimizers optimizers);

  /// Takes in changes to the optimizers' groups. Cheap when there are none.
  void refresh();
  /// A copy that also has what was registered in the models since the groups last changed.
  Parameters rescanned() const;

  std::size_t size() const { return parameters_.size(); }
  const NamedTensor& operator[](std::size_t index) const { return parameters_[index]; }
  const std::vector<NamedTensor>& parameters() const { return parameters_; }
  const std::vector<NamedTensor>& buffers() const { return buffers_; }
  const Models& models() const { return models_; }
  const Optimizers& optimizers() const { return optimizers_; }
  c10::Device device() const { return parameters_.front().tensor.device(); }
  /// Covers which parameter is in which group.
  std::uint64_t grouping_hash() const { return grouping_hash_; }

 private:
  std::vector<const void*> list_groups() const;
  void scan_module(const std::string& prefix, const torch::nn::Module& module);
  void scan_optimizers();
  void check_new(std::size_t first) const;
  void check_pairing() const;
  void check_overlap() const;

  Models models_;
  Optimizers optimizers_;
  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  std::unordered_map<const void*, std::size_t> parameter_index_;
  std::unordered_map<const void*, std::size_t> buffer_index_;
  std::vector<const void*> groups_;
  std::uint64_t grouping_hash_ = 0;
};

}  // namespace lockstep::detail

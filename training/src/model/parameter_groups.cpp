#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/named_tensor.h>
#include <lockstep/training/parameter_groups.h>
#include <torch/csrc/jit/api/module.h>

#include <algorithm>

namespace lockstep {
namespace {

using detail::NamedTensor;

std::vector<NamedTensor> parameters_by_name(const ModelRef& model) {
  std::vector<NamedTensor> all;
  std::unordered_map<const void*, std::size_t> places;
  const auto add = [&](const std::string& name, const at::Tensor& tensor) {
    const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), all.size());
    is_new ? all.push_back({name, tensor}) : all[place->second].aliases.push_back(name);
  };
  if (const auto* module = std::get_if<torch::nn::Module*>(&model.source())) {
    for (const auto& one : (*module)->named_parameters()) add(one.key(), one.value());
  } else if (const auto* script = std::get_if<1>(&model.source())) {
    for (const auto& one : (*script)->named_parameters()) add(one.name, one.value);
  }
  return all;
}

}  // namespace

std::vector<torch::optim::OptimizerParamGroup> parameter_groups(
    const ModelRef& model, const std::vector<GroupRule>& rules) {
  const std::vector<NamedTensor> all = parameters_by_name(model);
  detail::require(!all.empty(), "parameter_groups needs a module that has parameters");
  std::vector<std::size_t> rule_of(all.size(), rules.size());
  for (std::size_t r = 0; r < rules.size(); ++r) {
    for (const std::string& pattern : rules[r].patterns) {
      bool is_used = false;
      for (std::size_t i = 0; i < all.size(); ++i) {
        if (!all[i].matches(pattern)) continue;
        is_used = true;
        rule_of[i] = std::min(rule_of[i], r);
      }
      detail::require(is_used, "the pattern '", pattern, "' names no parameter; names look like '",
                      all.back().name, "'");
    }
  }
  const auto members = [&](std::size_t rule) {
    std::vector<at::Tensor> tensors;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (rule_of[i] == rule) tensors.push_back(all[i].tensor);
    }
    return tensors;
  };
  std::vector<torch::optim::OptimizerParamGroup> groups;
  if (!members(rules.size()).empty()) groups.emplace_back(members(rules.size()));
  for (std::size_t r = 0; r < rules.size(); ++r) {
    detail::require(!members(r).empty(), "earlier rules take all that {",
                    detail::list_names(rules[r].patterns, 5),
                    "} names; put the narrower rule first");
    groups.emplace_back(members(r), rules[r].options->clone());
  }
  return groups;
}

}  // namespace lockstep

#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/parameters.h>

#include <algorithm>
#include <set>

namespace lockstep::detail {
namespace {

bool is_norm_layer(std::string_view type) {
  if (type.ends_with("Impl")) type.remove_suffix(4);
  if (type.ends_with("1d") || type.ends_with("2d") || type.ends_with("3d")) type.remove_suffix(2);
  return type.ends_with("Norm");
}

void add_tensor(std::vector<NamedTensor>& list, std::unordered_map<const void*, std::size_t>& index,
                NamedTensor entry) {
  if (!entry.tensor.defined()) return;
  const auto [place, is_new] = index.try_emplace(entry.tensor.unsafeGetTensorImpl(), list.size());
  if (is_new) {
    list.push_back(std::move(entry));
    return;
  }
  NamedTensor& known = list[place->second];
  if (known.name != entry.name &&
      std::count(known.aliases.begin(), known.aliases.end(), entry.name) == 0) {
    known.aliases.push_back(entry.name);
  }
}

}  // namespace

Parameters::Parameters(Models models, Optimizers optimizers)
    : models_(std::move(models)), optimizers_(std::move(optimizers)) {
  require(!models_.empty() && !optimizers_.empty(), "pass at least one model and one optimizer");
  std::set<std::string> names;
  for (const auto& model : models_) {
    require(names.insert(model.name).second && (models_.size() == 1 || !model.name.empty()),
            "the model name '", model.name, "' is empty or used twice; give each model its own");
  }
  refresh();
  require(!parameters_.empty(), "the model has no parameters; register them before attaching");
  check_pairing();
}

std::vector<const void*> Parameters::list_groups() const {
  std::vector<const void*> list;
  list.reserve(groups_.size());
  for (const torch::optim::Optimizer& optimizer : optimizers_) {
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& tensor : group.params()) list.push_back(tensor.unsafeGetTensorImpl());
      list.push_back(nullptr);
    }
    list.push_back(&optimizer);
  }
  return list;
}

void Parameters::refresh() {
  // Through a copy: a refused change must leave no trace, so that the host can undo it and go on.
  if (list_groups() != groups_) *this = rescanned();
}

Parameters Parameters::rescanned() const {
  Parameters next = *this;
  for (const auto& model : models_) {
    next.scan_module(model.name.empty() ? "" : model.name + ".", model.module);
  }
  next.scan_optimizers();
  next.check_new(size());
  next.check_overlap();
  next.groups_ = list_groups();
  return next;
}

void Parameters::scan_module(const std::string& prefix, const torch::nn::Module& module) {
  const bool norm = is_norm_layer(module.name());
  for (const auto& item : module.named_parameters(false)) {
    add_tensor(parameters_, parameter_index_, {prefix + item.key(), item.value(), {}, norm});
  }
  for (const auto& item : module.named_buffers(false)) {
    add_tensor(buffers_, buffer_index_, {prefix + item.key(), item.value(), {}, norm});
  }
  for (const auto& child : module.named_children()) {
    scan_module(prefix + child.key() + ".", *child.value());
  }
}

void Parameters::scan_optimizers() {
  for (auto& parameter : parameters_) {
    parameter.optimizer = -1;
    parameter.groups.clear();
  }
  Hash hash;
  for (std::size_t o = 0; o < optimizers_.size(); ++o) {
    const auto& groups = optimizers_[o].get().param_groups();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      for (const auto& tensor : groups[g].params()) {
        if (!parameter_index_.contains(tensor.unsafeGetTensorImpl())) {
          add_tensor(parameters_, parameter_index_, {c10::str("extra_parameter_", size()), tensor});
        }
        const std::size_t index = parameter_index_.at(tensor.unsafeGetTensorImpl());
        NamedTensor& parameter = parameters_[index];
        require(parameter.optimizer < 0 || parameter.optimizer == static_cast<int>(o),
                "parameter '", parameter.name, "' is in two optimizers; give it to one");
        parameter.optimizer = static_cast<int>(o);
        parameter.groups.push_back(g);
        hash.add(index).add(o).add(g);
      }
    }
  }
  grouping_hash_ = hash.value();
}

void Parameters::check_new(std::size_t first) const {
  for (std::size_t i = first; i < size(); ++i) {
    const auto& [name, tensor] = std::tie(parameters_[i].name, parameters_[i].tensor);
    require(tensor.device() == device(), "parameter '", name, "' is on ", tensor.device(), " but '",
            parameters_[0].name, "' is on ", device(), "; move the whole model to one device");
    require(tensor.is_cpu() || tensor.is_cuda(), "parameter '", name, "' is on ", tensor.device(),
            "; the devices supported are cpu and cuda");
    require(tensor.layout() == c10::kStrided && tensor.is_leaf(), "parameter '", name,
            "' is sparse or computed from another tensor; register a dense leaf tensor");
    const auto dtype = tensor.scalar_type();
    require(
        !tensor.requires_grad() || dtype == c10::kFloat || dtype == c10::kDouble || is_half(dtype),
        "parameter '", name, "' has type ", dtype,
        "; the types that can be trained are Float, Double, BFloat16 and Half");
  }
}

/// Tensors from outside the models may be trained beside them, or beside frozen ones.
void Parameters::check_pairing() const {
  bool trainable = false;
  for (const auto& model : models_) {
    for (const auto& tensor : model.module.get().parameters()) {
      if (!tensor.defined()) continue;
      if (parameters_[parameter_index_.at(tensor.unsafeGetTensorImpl())].optimizer >= 0) return;
      trainable = trainable || tensor.requires_grad();
    }
  }
  require(!trainable || std::none_of(parameters_.begin(), parameters_.end(),
                                     [](const NamedTensor& entry) { return entry.optimizer >= 0; }),
          "the optimizer has none of the model's parameters; pass the optimizer that was built "
          "from this model, or freeze the model if only other tensors are to be trained");
}

void Parameters::check_overlap() const {
  std::vector<std::pair<std::uintptr_t, const NamedTensor*>> starts;
  for (const auto& parameter : parameters_) {
    const at::Tensor& tensor = parameter.tensor;
    if (tensor.numel() > 0 && tensor.is_non_overlapping_and_dense()) {
      starts.emplace_back(reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()), &parameter);
    }
  }
  std::sort(starts.begin(), starts.end());
  for (std::size_t i = 1; i < starts.size(); ++i) {
    const auto& [start, before] = starts[i - 1];
    require(start + before->tensor.nbytes() <= starts[i].first, "parameters '", before->name,
            "' and '", starts[i].second->name,
            "' are different tensors that share memory; to tie weights, use one tensor in both "
            "places");
  }
}

}  // namespace lockstep::detail

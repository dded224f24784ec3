// When to look at the models again, and what is refused. The scan is in parameter_matching.cpp.

#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/parameters.h>

#include <algorithm>
#include <set>

namespace lockstep::detail {
namespace {

bool is_bare(const NamedModel& model) {
  return std::holds_alternative<at::Tensor>(model.module.source());
}

}  // namespace

Parameters::Parameters(Models models, Optimizers optimizers)
    : models_(std::move(models)), optimizers_(std::move(optimizers)) {
  require(!models_.empty() && !optimizers_.empty(), "pass at least one model and one optimizer");
  const auto modules = std::ssize(models_) - std::ranges::count_if(models_, is_bare);
  std::set<std::string> names;
  for (const auto& model : models_) {
    const bool needs_name = is_bare(model) ? models_.size() > 1 : modules > 1;
    require(names.insert(model.name).second && !(needs_name && model.name.empty()),
            "the model name '", model.name, "' is empty or used twice; give each model its own");
  }
  rescan();
  require(!parameters_.empty(), "the model has no parameters; register them before attaching");
  device_ = parameters_[0].tensor.device();
  for (const NamedTensor& entry : parameters_) check_entry(entry);
  check_overlap();
  check_names();
  check_pairing();
  // They would keep a replaced tensor alive.
  std::erase_if(models_, is_bare);
}

/// What must stay the same for the last scan to hold.
std::vector<std::int64_t> Parameters::outline() const {
  std::vector<std::int64_t> list;
  list.reserve(outline_.size());
  const auto add = [&](const void* address) {
    list.push_back(reinterpret_cast<std::intptr_t>(address));
  };
  for (const torch::optim::Optimizer& optimizer : optimizers_) {
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& tensor : group.params()) add(tensor.unsafeGetTensorImpl());
      add(nullptr);
    }
    add(&optimizer);
  }
  for (const auto& attribute : attributes_) add(attribute());
  for (const NamedTensor& entry : parameters_) {
    for (const std::int64_t size : entry.tensor.sizes()) list.push_back(size);
    list.push_back(-1);
  }
  return list;
}

void Parameters::refresh() {
  // Through a copy: a refused change must leave no trace, so that the host can undo it and go on.
  if (outline() != outline_) *this = rescanned();
}

bool Parameters::take_replacements(bool thorough) {
  if (thorough ? is_current() : outline() == outline_) return false;
  Parameters next = rescanned();
  if (next.revision_ == revision_) return false;
  *this = std::move(next);
  return true;
}

Parameters Parameters::rescanned() const {
  Parameters next = *this;
  next.rescan();
  for (std::size_t i = 0; i < next.size(); ++i) {
    if (i >= size() || next[i].revision != parameters_[i].revision) check_entry(next[i]);
  }
  next.check_overlap();
  return next;
}

std::vector<std::size_t> Parameters::present() const {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < size(); ++i) {
    if (!parameters_[i].is_gone()) indices.push_back(i);
  }
  return indices;
}

std::optional<std::size_t> Parameters::index_of(const at::Tensor& tensor) const {
  const auto found = index_.find(tensor.unsafeGetTensorImpl());
  if (found == index_.end() || !parameters_[found->second].tensor.is_same(tensor))
    return std::nullopt;
  return found->second;
}

bool Parameters::is_orphan(std::size_t index) const {
  const NamedTensor& entry = parameters_[index];
  return entry.origin == NamedTensor::Origin::model && entry.name == extra_name(index);
}

void Parameters::check_entry(const NamedTensor& entry) const {
  const auto& [name, tensor] = std::tie(entry.name, entry.tensor);
  require(tensor.device() == device(), "parameter '", name, "' is on ", tensor.device(), " but '",
          parameters_[0].name, "' is on ", device(), "; move the whole model to one device");
  require(tensor.is_cpu() || tensor.is_cuda(), "parameter '", name, "' is on ", tensor.device(),
          "; the devices supported are cpu and cuda");
  require(tensor.layout() == c10::kStrided && tensor.is_leaf(), "parameter '", name,
          "' is sparse or computed from another tensor; register a dense leaf tensor");
  require(!tensor.requires_grad() || is_numeric(tensor), "parameter '", name, "' has type ",
          tensor.scalar_type(),
          "; the types that can be trained are Float, Double, BFloat16, Half, ComplexFloat and "
          "ComplexDouble");
  require(!tensor.is_conj(), "parameter '", name,
          "' is a conj() view; register resolve_conj() of it");
}

void Parameters::check_names() const {
  std::set<std::string> names;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const NamedTensor& entry : *list) {
      if (entry.origin != NamedTensor::Origin::bare) names.insert(entry.name);
    }
  }
  for (const NamedTensor& entry : parameters_) {
    require(entry.origin != NamedTensor::Origin::bare || !names.contains(entry.name), "the name '",
            entry.name, "' is a model's already; give the tensor another");
  }
}

/// Tensors from outside the models may be trained beside them, or beside frozen ones.
void Parameters::check_pairing() const {
  bool trainable = false;
  bool extras = false;
  for (const NamedTensor& entry : parameters_) {
    const bool is_extra = entry.origin == NamedTensor::Origin::extra;
    if (!is_extra && entry.optimizer >= 0) return;
    extras = extras || is_extra;
    trainable = trainable || (!is_extra && entry.tensor.requires_grad());
  }
  require(!trainable || !extras,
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

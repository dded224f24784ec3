// The scan, the writer, and what is refused. Which tensor is which is in parameter_matching.cpp.

#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/master.h>
#include <lockstep/training/detail/model/parameters.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace lockstep::detail {
namespace {

/// Never 0. Every step asks this of every parameter, so it is no real hash.
std::uint64_t place_of(const at::Tensor& tensor) {
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15ULL;
  std::uint64_t place = address_of(tensor) * kOdd + static_cast<int>(tensor.scalar_type());
  for (const std::int64_t stride : tensor.strides()) place = place * kOdd + stride;
  return place << 1U | 1U;
}

std::uint64_t writes_to(const at::Tensor& tensor) {
  const Master* master = Master::of(tensor);
  return version_of(tensor) + (master != nullptr ? master->writes : 0);
}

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
  for (std::size_t i = 0; i < size(); ++i) note_own_write(i);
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

ChangeSet& Parameters::scan(Look look, bool counts_writes) {
  const bool thorough = look == Look::all_replacements || look == Look::models;
  if (look != Look::tensors && (thorough ? !is_current() : outline() != outline_)) {
    try {
      Parameters next = rescanned();
      if (look >= Look::optimizers || next.revision_ != revision_) *this = std::move(next);
    } catch (const UsageError&) {
      if (look >= Look::optimizers) throw;
    }
  }
  for (std::size_t i = 0; i < size(); ++i) {
    NamedTensor& entry = parameters_[i];
    const std::uint64_t place = place_of(entry.tensor);
    const std::uint64_t version = writes_to(entry.tensor);
    if (place == entry.place && version == entry.version) continue;
    if (place != entry.place) changes_.moved[i] = open_forwards > 0;
    // One that is new has not been looked at before.
    if (counts_writes && entry.place != 0) {
      ++host_writes_;
      changes_.written_in_forward = changes_.written_in_forward || open_forwards > 0;
    }
    entry.place = place;
    entry.version = version;
  }
  return changes_;
}

void Parameters::write(std::size_t index, const at::Tensor& value) {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (Master* master = Master::of(tensor)) {
    const bool fits = value.scalar_type() == c10::kFloat && value.device() == tensor.device() &&
                      value.strides() == tensor.strides();
    master->write(0, flat(fits ? value : laid_out(value, tensor, c10::kFloat)));
    tensor.unsafeGetTensorImpl()->bump_version();
  } else {
    assign(tensor, value);
  }
  // If the host has moved it, the next scan must still find that.
  parameters_[index].version = writes_to(tensor);
}

void Parameters::write(std::size_t index, std::int64_t first, const at::Tensor& run) {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (Master* master = Master::of(tensor)) {
    master->write(first, run.to(tensor.device(), c10::kFloat));
  } else {
    flat(tensor).narrow(0, first, run.numel()).copy_(run);
  }
  tensor.unsafeGetTensorImpl()->bump_version();
  parameters_[index].version = writes_to(tensor);
}

void Parameters::note_own_write(std::size_t index) {
  NamedTensor& entry = parameters_[index];
  entry.place = place_of(entry.tensor);
  entry.version = writes_to(entry.tensor);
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

Indices Parameters::all() const {
  Indices indices(size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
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

void for_precise_values(
    const Parameters& parameters, const Indices& indices,
    const std::function<void(const Indices&, const std::vector<at::Tensor>&)>& use) {
  constexpr std::int64_t kBatchElements = std::int64_t{1} << 23;
  for (auto next = indices.begin(); next != indices.end();) {
    Indices batch;
    std::vector<at::Tensor> values;
    std::vector<const Master*> in_place;
    for (std::int64_t copied = 0; next != indices.end() && copied < kBatchElements; ++next) {
      const at::Tensor& tensor = parameters[batch.emplace_back(*next)].tensor;
      const Master* master = Master::of(tensor);
      if (master == nullptr || master->sharded) {
        values.push_back(tensor);
      } else if (master->has_fp32_rest()) {
        values.push_back(shaped(master->rest, tensor));
        in_place.push_back(master);
      } else {
        values.push_back(precise(tensor));
        copied += tensor.numel();
      }
    }
    take_raw_writes(in_place);
    use(batch, values);
  }
}

}  // namespace lockstep::detail

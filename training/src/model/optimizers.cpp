#include <ATen/ops/empty.h>
#include <c10/util/Type.h>
#include <lockstep/training/detail/model/deferred.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <lockstep/training/detail/model/rule_types.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <sstream>

#include "archives/archive.h"

namespace lockstep::detail {
namespace {

namespace optim = torch::optim;

/// Calls `visit(name, reference)` for each option.
template <typename Visit>
void visit_options(optim::OptimizerOptions& options, Visit visit) {
  bool known = false;
  kernels::Rules::for_each([&]<class Rule>(Rule) {
    auto* typed = known ? nullptr : dynamic_cast<typename Rule::Options*>(&options);
    if (typed != nullptr) Rule::visit(*typed, visit);
    known = known || typed != nullptr;
  });
  if (known) return;
  double before = 0;
  try {
    before = options.get_lr();
  } catch (const c10::Error&) {
    return;  // The base class throws when the type has no learning rate.
  }
  double lr = before;
  visit("lr", lr);
  if (lr != before) options.set_lr(lr);
}

template <class Rule>
constexpr FusedRule describe() {
  using Given = const optim::OptimizerOptions&;
  using Own = const typename Rule::Options&;
  return {.number = kernels::Rules::number_of<Rule>(),
          .names = Rule::kNames,
          .required = Rule::kRequired,
          .codes = Rule::kCodes,
          .needs_norms = Rule::kNeedsNorms,
          .used = [](Given options) { return Rule::used(dynamic_cast<Own>(options)); },
          .initial_value =
              [](Given options) { return Rule::initial_value(dynamic_cast<Own>(options)); },
          .recipe =
              [](Given options, std::int64_t step) {
                return kernels::make_recipe<Rule>(dynamic_cast<Own>(options), step);
              },
          .twin = [](const optim::Optimizer& optimizer) -> std::unique_ptr<optim::Optimizer> {
            return std::make_unique<typename Rule::Optimizer>(
                optimizer.param_groups(), dynamic_cast<Own>(optimizer.defaults()));
          }};
}

const FusedRule* rule_for_type(const optim::Optimizer& optimizer) {
  const FusedRule* found = nullptr;
  kernels::Rules::for_each([&]<class Rule>(Rule) {
    static constexpr FusedRule kDescription = describe<Rule>();
    if (typeid(optimizer) == typeid(typename Rule::Optimizer)) found = &kDescription;
  });
  return found;
}

torch::serialize::InputArchive open_archive(const at::Tensor& bytes, c10::Device device) {
  return read_as_data({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}, device);
}

}  // namespace

std::vector<OptionValue> read_options(const optim::OptimizerOptions& options) {
  std::vector<OptionValue> values;
  // This visitor only reads.
  visit_options(const_cast<optim::OptimizerOptions&>(options), [&](const char* name, auto value) {
    values.push_back({name, static_cast<double>(value)});
  });
  return values;
}

void write_options(optim::OptimizerOptions& options, std::span<const double> values) {
  std::size_t next = 0;
  visit_options(options,
                [&]<typename T>(const char*, T& value) { value = static_cast<T>(values[next++]); });
}

std::vector<double> read_options(const Optimizers& optimizers) {
  std::vector<double> values;
  for (const optim::Optimizer& optimizer : optimizers) {
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& option : read_options(group.options())) values.push_back(option.value);
    }
  }
  return values;
}

void write_options(const Optimizers& optimizers, std::span<const double> values) {
  for (optim::Optimizer& optimizer : optimizers) {
    for (auto& group : optimizer.param_groups()) {
      write_options(group.options(), values);
      values = values.subspan(read_options(group.options()).size());
    }
  }
}

std::vector<std::string> option_names(const Optimizers& optimizers) {
  std::vector<std::string> names;
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    const auto& groups = optimizers[o].get().param_groups();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      for (const auto& option : read_options(groups[g].options())) {
        names.push_back(c10::str(option.name, " of group ", g, " of optimizer ", o));
      }
    }
  }
  return names;
}

at::Tensor save_archive(const optim::Optimizer& optimizer) {
  // LBFGS cannot save the tensors that it has not written yet, and never reads them.
  for (const auto& [key, state] : optimizer.state()) {
    auto* lbfgs = dynamic_cast<optim::LBFGSParamState*>(state.get());
    if (lbfgs == nullptr) continue;
    lbfgs->al().reset();
    for (at::Tensor* tensor : {&lbfgs->d(), &lbfgs->H_diag(), &lbfgs->prev_flat_grad()}) {
      if (!tensor->defined()) *tensor = at::empty({0});
    }
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  const std::string text = stream.str();
  at::Tensor bytes = at::empty({std::ssize(text)}, c10::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
  return bytes;
}

bool is_empty_archive(const at::Tensor& bytes) {
  return open_archive(bytes, c10::kCPU).keys().empty();
}

void load_archive(optim::Optimizer& optimizer, const at::Tensor& bytes, c10::Device device) {
  auto archive = open_archive(bytes, device);
  optimizer.state().clear();
  optimizer.load(archive);
}

std::string type_name(const optim::Optimizer& optimizer) {
  return c10::demangle(typeid(optimizer).name());
}

const FusedRule* fused_rule(const optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (std::ranges::any_of(group.params(), &at::Tensor::is_complex)) return nullptr;
  }
  return rule_for_type(optimizer);
}

double initial_moment(const optim::OptimizerOptions& options) {
  double value = 0;
  kernels::Rules::for_each([&]<class Rule>(Rule) {
    if (const auto* typed = dynamic_cast<const typename Rule::Options*>(&options))
      value = Rule::initial_value(*typed);
  });
  return value;
}

bool needs_closure(const optim::Optimizer& optimizer) {
  return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr;
}

bool may_search(const optim::Optimizer& optimizer) {
  return rule_for_type(optimizer) == nullptr;
}

std::optional<ParameterState> open_state(optim::OptimizerParamState& state) {
  std::optional<ParameterState> contents;
  kernels::Rules::for_each([&]<class Rule>(Rule) {
    auto* typed = contents ? nullptr : dynamic_cast<typename Rule::State*>(&state);
    if (typed == nullptr) return;
    const kernels::StateFields fields = Rule::fields(*typed);
    contents = {fields.step != nullptr ? *fields.step : 1,
                {std::begin(fields.moments), std::ranges::find(fields.moments, nullptr)}};
    for (const at::Tensor* moment : contents->moments) make_if_deferred(*moment);
  });
  return contents;
}

optim::OptimizerParamState* state_of(const Optimizers& optimizers, const NamedTensor& parameter) {
  if (parameter.optimizer < 0) return nullptr;
  auto& states = optimizers[parameter.optimizer].get().state();
  const auto found = states.find(parameter.tensor.unsafeGetTensorImpl());
  return found == states.end() ? nullptr : found->second.get();
}

}  // namespace lockstep::detail

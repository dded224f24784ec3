#include <ATen/ops/empty.h>
#include <c10/util/Type.h>
#include <lockstep/training/detail/optimizers.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <sstream>

namespace lockstep::detail {
namespace {

namespace optim = torch::optim;

template <typename AdamLike, typename Visit>
void visit_adam(AdamLike& options, Visit& visit) {
  visit("lr", options.lr());
  visit("beta1", std::get<0>(options.betas()));
  visit("beta2", std::get<1>(options.betas()));
  visit("eps", options.eps());
  visit("weight_decay", options.weight_decay());
  visit("amsgrad", options.amsgrad());
}

/// Calls `visit(name, reference)` for each option.
template <typename Visit>
void visit_options(optim::OptimizerOptions& options, Visit visit) {
  if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) {
    visit_adam(*adam, visit);
  } else if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) {
    visit_adam(*adamw, visit);
  } else if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    visit("lr", sgd->lr());
    visit("momentum", sgd->momentum());
    visit("dampening", sgd->dampening());
    visit("weight_decay", sgd->weight_decay());
    visit("nesterov", sgd->nesterov());
  } else if (auto* rmsprop = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    visit("lr", rmsprop->lr());
    visit("alpha", rmsprop->alpha());
    visit("eps", rmsprop->eps());
    visit("weight_decay", rmsprop->weight_decay());
    visit("momentum", rmsprop->momentum());
    visit("centered", rmsprop->centered());
  } else if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    visit("lr", adagrad->lr());
    visit("lr_decay", adagrad->lr_decay());
    visit("weight_decay", adagrad->weight_decay());
    visit("eps", adagrad->eps());
  } else {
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
}

torch::serialize::InputArchive open_archive(const at::Tensor& bytes, c10::Device device) {
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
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

std::optional<kernels::Rule> fused_rule(const optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    if (std::ranges::any_of(group.params(), &at::Tensor::is_complex)) return std::nullopt;
  }
  if (typeid(optimizer) == typeid(optim::Adam)) return kernels::Rule::adam;
  if (typeid(optimizer) == typeid(optim::AdamW)) return kernels::Rule::adamw;
  if (typeid(optimizer) == typeid(optim::SGD)) return kernels::Rule::sgd;
  return std::nullopt;
}

bool keeps_no_state(const optim::Optimizer& optimizer) {
  return std::ranges::all_of(optimizer.param_groups(), [](const auto& group) {
    const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&group.options());
    return sgd != nullptr && sgd->momentum() == 0;
  });
}

bool needs_closure(const optim::Optimizer& optimizer) {
  return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr;
}

bool may_search(const optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return type != typeid(optim::Adam) && type != typeid(optim::AdamW) &&
         type != typeid(optim::SGD) && type != typeid(optim::RMSprop) &&
         type != typeid(optim::Adagrad);
}

std::optional<ParameterState> open_state(optim::OptimizerParamState& state) {
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) {
    return {{adam->step(), {&adam->exp_avg(), &adam->exp_avg_sq(), &adam->max_exp_avg_sq()}}};
  }
  if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(&state)) {
    return {{adamw->step(), {&adamw->exp_avg(), &adamw->exp_avg_sq(), &adamw->max_exp_avg_sq()}}};
  }
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state))
    return {{0, {&sgd->momentum_buffer()}}};
  if (auto* rms = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {{rms->step(), {&rms->square_avg(), &rms->momentum_buffer(), &rms->grad_avg()}}};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    return {{adagrad->step(), {&adagrad->sum()}}};
  }
  return std::nullopt;
}

optim::OptimizerParamState* state_of(const Optimizers& optimizers, const NamedTensor& parameter) {
  if (parameter.optimizer < 0) return nullptr;
  auto& states = optimizers[parameter.optimizer].get().state();
  const auto found = states.find(parameter.tensor.unsafeGetTensorImpl());
  return found == states.end() ? nullptr : found->second.get();
}

}  // namespace lockstep::detail

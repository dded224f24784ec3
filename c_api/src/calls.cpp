// These functions throw. See Note [Two libraries].

#include <lockstep/c_api.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/plugin/plugin.h>

#include <cmath>

#include "index_batches.h"
#include "json_options.h"

using lockstep::detail::require;

struct lockstep_world {
  lockstep::World world = lockstep::World::from_env();
};

struct lockstep_plugin {
  lockstep::Plugin& attached() {
    if (!plugin)
      throw lockstep::UsageError("the plugin is not attached; call lockstep_attach first");
    return *plugin;
  }
  lockstep::Plugin& outside_forward() {
    require(!forward, "a forward is open; call lockstep_end_forward first");
    return attached();
  }
  torch::optim::OptimizerOptions& options_of(int group) {
    auto& all = attached().optimizers()[0].get().param_groups();
    require(group >= 0 && group < std::ssize(all), "there is no group ", group);
    return all[group].options();
  }

  lockstep::World world;
  std::shared_ptr<torch::nn::Module> model = std::make_shared<torch::nn::Module>();
  std::map<int, std::vector<at::Tensor>> groups{};
  std::map<const void*, int> group_of{};
  std::unique_ptr<torch::optim::Optimizer> optimizer{};
  std::optional<lockstep::Plugin> plugin{};
  std::optional<lockstep::c_api::IndexBatches> batches{};
  std::optional<lockstep::Plugin::PrecisionScope> forward{};
  std::optional<lockstep::StepResult> result{};
};

namespace {

/// A scope puts back what it found on its thread, so the innermost must end first.
thread_local std::vector<const lockstep_plugin*> open_forwards;

const at::Tensor& tensor_at(const void* pointer) {
  const auto& tensor = *static_cast<const at::Tensor*>(pointer);
  require(tensor.unsafeGetTensorImpl() != nullptr && tensor.defined(), "the tensor is undefined");
  return tensor;
}

/// A module's names have no dots, so each part of a name gets a module.
void add_under(torch::nn::Module& module, const std::string& name, const at::Tensor& tensor,
               bool is_buffer) {
  const std::size_t dot = name.find('.');
  const std::string own = name.substr(0, dot);
  if (dot == std::string::npos) {
    require(
        !module.named_parameters(false).contains(own) && !module.named_buffers(false).contains(own),
        "a tensor of this name has been added already");
    is_buffer ? module.register_buffer(own, tensor)
              : module.register_parameter(own, tensor, tensor.requires_grad());
    return;
  }
  if (!module.named_children().contains(own))
    module.register_module(own, std::make_shared<torch::nn::Module>());
  add_under(*module.named_children()[own], name.substr(dot + 1), tensor, is_buffer);
}

}  // namespace

int lockstep_world_open(const char* /*torch_version*/, lockstep_world** world) {
  *world = new lockstep_world();
  return LOCKSTEP_OK;
}

int lockstep_world_close(lockstep_world** world) {
  require(*world != nullptr, "the world is null, or was closed already");
  delete std::exchange(*world, nullptr);
  return LOCKSTEP_OK;
}

int lockstep_world_place(lockstep_world* world, int* rank, int* size, int* gpu) {
  const c10::Device device = world->world.device();
  *rank = world->world.rank();
  *size = world->world.size();
  *gpu = device.is_cuda() ? device.index() : -1;
  return LOCKSTEP_OK;
}

int lockstep_world_mean(lockstep_world* world, const char* name, double value, int64_t count,
                        double* mean) {
  *mean = world->world.mean(value, count, name);
  return LOCKSTEP_OK;
}

int lockstep_world_stop_on_signals(lockstep_world* world) {
  world->world.stop_on_signals();
  return LOCKSTEP_OK;
}

int lockstep_open(lockstep_world* world, lockstep_plugin** plugin) {
  *plugin = new lockstep_plugin{world->world};
  return LOCKSTEP_OK;
}

int lockstep_add_tensor(lockstep_plugin* plugin, const char* name, const void* tensor, int group) {
  require(!plugin->plugin, "the plugin is attached already; add all tensors before that");
  const std::string dotted = c10::str('.', name, '.');
  require(dotted.size() <= 1002 && dotted.find("..") == std::string::npos,
          "a name has at most 1,000 bytes, and no empty part between its dots");
  const at::Tensor& added = tensor_at(tensor);
  require(group >= LOCKSTEP_BUFFER, "there is no group ", group);
  require(added.is_leaf(), "'", name, "' was computed from another tensor; detach it first");
  require(group != LOCKSTEP_BUFFER || !added.requires_grad(), "'", name,
          "' needs a gradient, so it belongs in a group");
  const auto tied = plugin->group_of.find(added.unsafeGetTensorImpl());
  require(tied == plugin->group_of.end() || tied->second == group, "'", name,
          "' is in another group under another name");
  add_under(*plugin->model, name, added, group == LOCKSTEP_BUFFER);
  if (plugin->group_of.emplace(added.unsafeGetTensorImpl(), group).second && group >= 0)
    plugin->groups[group].push_back(added);
  return LOCKSTEP_OK;
}

int lockstep_attach(lockstep_plugin* plugin, const char* options) {
  require(!plugin->plugin, "the plugin is attached already");
  auto attachment = lockstep::c_api::attachment_from(options, plugin->groups);
  plugin->optimizer = std::move(attachment.optimizer);
  plugin->plugin.emplace(plugin->world, *plugin->model, *plugin->optimizer, attachment.options,
                         __func__);
  return LOCKSTEP_OK;
}

int lockstep_close(lockstep_plugin** plugin) {
  require(*plugin != nullptr, "the plugin is null, or was closed already");
  require(!(*plugin)->forward, "a forward is open; call lockstep_end_forward first");
  const std::unique_ptr<lockstep_plugin> owned(std::exchange(*plugin, nullptr));
  owned->batches.reset();
  if (auto& attached = owned->plugin) attached->detach(__func__);
  return LOCKSTEP_OK;
}

int lockstep_begin_forward(lockstep_plugin* plugin) {
  lockstep::Plugin& attached = plugin->outside_forward();
  plugin->forward.emplace(attached);
  open_forwards.push_back(plugin);
  return LOCKSTEP_OK;
}

int lockstep_end_forward(lockstep_plugin* plugin) {
  require(plugin->forward.has_value(), "no forward is open");
  require(!open_forwards.empty() && open_forwards.back() == plugin,
          "a forward ends on the thread that began it, and after any that began inside it");
  open_forwards.pop_back();
  plugin->forward.reset();
  return LOCKSTEP_OK;
}

int lockstep_backward(lockstep_plugin* plugin, const void* loss, int64_t samples) {
  plugin->outside_forward().backward(
      tensor_at(loss), {.samples = samples == -1 ? std::nullopt : std::optional(samples)},
      __func__);
  return LOCKSTEP_OK;
}

int lockstep_step(lockstep_plugin* plugin) {
  plugin->result = plugin->outside_forward().step(__func__);
  return LOCKSTEP_OK;
}

int lockstep_flush(lockstep_plugin* plugin) {
  plugin->result = plugin->outside_forward().flush(__func__);
  return LOCKSTEP_OK;
}

int lockstep_step_result(lockstep_plugin* plugin, lockstep_result* result) {
  const auto& last = plugin->result;
  if (!last) throw lockstep::UsageError("no step has been taken");
  *result = {last->grad_norm(), last->loss_scale(), last->applied(), last->skipped()};
  return LOCKSTEP_OK;
}

int lockstep_progress(lockstep_plugin* plugin, int64_t* steps, int64_t* epoch,
                      int* stop_requested) {
  const auto& batches = plugin->batches;
  *steps = plugin->attached().steps();
  *epoch = batches ? batches->sampler.epoch() : 0;
  *stop_requested = plugin->attached().stop_requested();
  return LOCKSTEP_OK;
}

int lockstep_get_lr(lockstep_plugin* plugin, int group, double* rate) {
  *rate = plugin->options_of(group).get_lr();
  return LOCKSTEP_OK;
}

int lockstep_set_lr(lockstep_plugin* plugin, int group, double rate) {
  require(rate >= 0 && std::isfinite(rate), "a learning rate is finite and not negative");
  plugin->options_of(group).set_lr(rate);
  return LOCKSTEP_OK;
}

int lockstep_add_sampler(lockstep_plugin* plugin, const char* options) {
  lockstep::Plugin& attached = plugin->attached();
  require(!plugin->batches, "the plugin has a sampler already");
  auto given = lockstep::c_api::sampler_options_from(options);
  given.rank = plugin->world.rank();
  given.world_size = plugin->world.size();
  try {
    attached.add_sampler(plugin->batches.emplace(given).sampler);
  } catch (...) {
    plugin->batches.reset();
    throw;
  }
  return LOCKSTEP_OK;
}

int lockstep_next_batch(lockstep_plugin* plugin, const int64_t** items, int64_t* count) {
  plugin->outside_forward();
  auto& batches = plugin->batches;
  if (!batches) throw lockstep::UsageError("there is no sampler; call lockstep_add_sampler first");
  const std::vector<int64_t>* next = batches->next();
  *items = next != nullptr ? next->data() : nullptr;
  *count = next != nullptr ? std::ssize(*next) : -1;
  return LOCKSTEP_OK;
}

int lockstep_save(lockstep_plugin* plugin, const char* root, const char* options) {
  plugin->outside_forward().save(root, lockstep::c_api::save_options_from(options), __func__);
  return LOCKSTEP_OK;
}

int lockstep_resume(lockstep_plugin* plugin, const char* root) {
  auto& batches = plugin->batches;
  if (plugin->outside_forward().resume(root, __func__) && batches) batches->end_loop();
  return LOCKSTEP_OK;
}

int lockstep_rescue_to(lockstep_plugin* plugin, const char* root) {
  plugin->outside_forward().rescue_to(root, __func__);
  return LOCKSTEP_OK;
}

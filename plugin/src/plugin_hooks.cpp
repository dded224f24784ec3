#include <ATen/ops/tensor.h>
#include <c10/util/ScopeExit.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/samplers/detail/order.h>
#include <lockstep/samplers/detail/sampler_access.h>

#include <cmath>
#include <sstream>

#include "plugin_impl.h"

namespace lockstep {
namespace {

/// LRScheduler can neither be saved nor tell its count, but a subclass may name the member.
struct SchedulerCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) {
    return scheduler.*(&SchedulerCount::step_count_);
  }
};

unsigned stored_count(const StateDict& state) {
  const auto found = state.tensors.find("count");
  if (found == state.tensors.end() || found->second.numel() != 1) {
    throw CheckpointError("it holds no scheduler's count");
  }
  return static_cast<unsigned>(found->second.item<std::int64_t>());
}

const std::string& stored_position(const StateDict& state) {
  const auto found = state.values.find("position");
  if (found == state.values.end()) throw CheckpointError("it holds no sampler's position");
  return found->second;
}

/// Tells the rescues of `run`, and of those that it is part of, when a loop has trained to an
/// epoch's end, and when the next one begins.
std::shared_ptr<samplers::LoopWatcher> closing_watcher(
    detail::Run& run, const std::shared_ptr<samplers::DistributedSampler>& sampler,
    const std::string& prefix, const std::shared_ptr<HookHandle>& handle) {
  struct Loop {
    std::int64_t epoch = 0;
    std::int64_t steps = 0;
    bool in_step = false;
    bool closing = false;
  };
  return std::make_shared<samplers::LoopWatcher>([=, &run, loop = Loop()](bool opens) mutable {
    if (!handle->active()) return;
    detail::ignoring_errors([&] {
      const bool was_closing = loop.closing;
      std::optional<StateDict> position;
      if (opens) {
        loop = {sampler->epoch(), run.steps(), run.step.accumulating()};
      } else if (sampler->epoch() == loop.epoch + 1 &&
                 (run.steps() > loop.steps || (run.step.accumulating() && !loop.in_step))) {
        loop.closing = true;
        position = {.values = {{"position",
                                samplers::SamplerAccess::state_at_end_of(*sampler, loop.epoch)}}};
      }
      if (loop.closing == was_closing) return;
      std::string full = prefix;
      for (std::optional<detail::Run::Member> next{{&run, ""}}; next; next = next->run->parent()) {
        full.insert(0, next->prefix);
        if (next->run->on_closing) next->run->on_closing(full, position);
      }
    });
  });
}

/// Null without shares. The sampler deals them out for as long as it lives.
std::shared_ptr<samplers::Dealer> dealer_for(detail::PluginAccess::Impl& self,
                                             const samplers::DistributedSampler& sampler) {
  if (!self.shares) return nullptr;
  detail::require(!sampler.options().match_python,
                  "with match_python, a sampler's batches depend on the number of ranks; turn that "
                  "off, or leave shares at 0");
  const auto deal = [&self, &shares = *self.shares](std::int64_t turn, bool opens) {
    self.rescuer.begin_forward();
    return shares.deal(turn, opens);
  };
  auto dealer = std::make_shared<samplers::Dealer>(samplers::Dealer{
      self.config.options.shares, deal, [&shares = *self.shares] { shares.rest(); }});
  samplers::SamplerAccess::deal_by(sampler, dealer);
  return dealer;
}

template <typename Hook>
HookHandle add_hook(detail::HookList<Hook>& list, Hook hook) {
  detail::require(static_cast<bool>(hook), "a hook is an empty std::function; pass a callable");
  return list.add(std::move(hook));
}

}  // namespace

HookHandle Plugin::before_forward(std::function<void()> hook) {
  return add_hook(impl().hooks.before_forward, std::move(hook));
}

HookHandle Plugin::after_forward(std::function<void()> hook) {
  return add_hook(impl().hooks.after_forward, std::move(hook));
}

HookHandle Plugin::before_step(std::function<void()> hook) {
  return add_hook(impl().hooks.before_step, std::move(hook));
}

HookHandle Plugin::on_gradients(std::function<void()> hook) {
  impl().step.require_whole_gradients("an on_gradients hook");
  return add_hook(impl().hooks.on_gradients, std::move(hook));
}

HookHandle Plugin::on_update(std::function<void(const StepResult&)> hook, Timing timing) {
  // On a GPU it would otherwise hear of a step from before it was added.
  impl().read_result();
  return add_hook(impl().hooks.on_update, detail::HostHooks::ResultHook{std::move(hook), timing});
}

HookHandle Plugin::on_overflow(std::function<void(const StepResult&)> hook, Timing timing) {
  impl().read_result();
  return add_hook(impl().hooks.on_overflow, detail::HostHooks::ResultHook{std::move(hook), timing});
}

HookHandle Plugin::on_step(std::function<void(const StepResult&)> hook) {
  return add_hook(impl().hooks.on_step, std::move(hook));
}

HookHandle Plugin::on_new_weights(std::function<void(const StepResult&, const at::Tensor&)> hook) {
  detail::require(static_cast<bool>(hook), "a hook is an empty std::function; pass a callable");
  const auto early_step = std::make_shared<std::int64_t>();
  HookHandle handle = on_update(
      [hook, early_step](const StepResult& result) {
        if (std::exchange(*early_step, 0) != result.step()) hook(result, {});
      },
      Timing::late);
  const auto early = [hook, early_step, &self = impl()](const StepResult& result) {
    // A prompt hook may yet write to the weights, and the next forward waits for it anyway.
    if (!self.step.has_unread_result() || self.hooks.has_prompt_hook()) return;
    *early_step = result.step();
    hook(result, self.engine.status()[offsetof(kernels::Status, overflow) / sizeof(double)]);
  };
  impl().hooks.on_step.add(early, handle);
  return handle;
}

HookHandle Plugin::on_resize(std::function<void(const at::Tensor&, const Carry&)> hook) {
  return add_hook(impl().hooks.on_resize, std::move(hook));
}

HookHandle Plugin::require_same(const std::string& name, const std::string& value) {
  return impl().hooks.settings.add({name, [value] { return value; }});
}

HookHandle Plugin::add_state(const std::string& name, StateHooks hooks) {
  return impl().run.add(name, std::move(hooks));
}

HookHandle Plugin::add_plugin(Plugin& other, const std::string& name) {
  return impl().run.add(name, {}, &other.impl().run);
}

HookHandle Plugin::add_scheduler(torch::optim::LRScheduler& scheduler, const std::string& name) {
  // As our last step of it has left that.
  const auto expected = std::make_shared<std::optional<unsigned>>();
  const HookHandle state = add_state(
      name, {.save =
                 [&] {
                   const std::int64_t count = SchedulerCount::of(scheduler);
                   return StateDict{.tensors = {{"count", at::tensor(count, c10::kLong)}}};
                 },
             .check = stored_count,
             .load =
                 [&scheduler, expected](const StateDict& stored) {
                   *expected = SchedulerCount::of(scheduler) = stored_count(stored);
                 },
             .rescue = Rescue::settled});
  const auto take_step = [this, &scheduler, expected](const StepResult&) {
    // On a GPU the host's own step comes before this one.
    const unsigned lead =
        SchedulerCount::of(scheduler) - expected->value_or(SchedulerCount::of(scheduler));
    // A scheduler that throws on one rank must not fall a step behind the others.
    const Scope counted([&, next = SchedulerCount::of(scheduler) + 1] {
      *expected = (SchedulerCount::of(scheduler) = next) - lead;
    });
    without_schedules([&] { scheduler.step(); });
  };
  const auto refuse_host_steps = [&scheduler, expected] {
    const unsigned count = SchedulerCount::of(scheduler);
    detail::require(std::exchange(*expected, count).value_or(count) == count,
                    "the loop steps a scheduler that add_scheduler() steps too, so it would run "
                    "twice as fast; remove one of the two");
  };
  impl().read_result();
  impl().hooks.on_update.add({take_step, Timing::late}, state);
  impl().hooks.before_step.add(refuse_host_steps, state);
  return state;
}

HookHandle Plugin::add_schedule(std::function<double(std::int64_t)> factor,
                                const std::string& name) {
  detail::require(static_cast<bool>(factor),
                  "the schedule is an empty std::function; pass a callable");
  detail::Rates& rates = impl().rates;
  const auto current = std::make_shared<double>(1);
  const auto evaluate = [this, current, of = std::move(factor)] {
    const std::int64_t count = updates();
    const double value = of(count);
    detail::require(std::isfinite(value) && value >= 0, "the schedule gave the factor ", value,
                    " after ", count, " updates; it must be finite and not negative");
    *current = value;
  };
  // A load applies the factors once all schedules have theirs. If this one is added only after it,
  // an earlier one may have moved the rates on.
  const auto follows_another = std::make_shared<bool>(rates.has_factors());
  const auto load = [&rates, evaluate, follows_another](const StateDict& stored) {
    if (!*follows_another) rates.load(stored);
    evaluate();
  };
  HookHandle state = add_state(
      name, {[&rates] { return rates.save(); },
             [&rates](const StateDict& stored) { rates.check(stored); }, load, Rescue::settled});
  *follows_another = false;
  auto undo = c10::make_scope_exit([&] { state.remove(); });
  const auto apply = [&rates, evaluate](const auto&... /*result*/) {
    // First with the old factor, in case another schedule has ended.
    rates.apply();
    evaluate();
    rates.apply();
  };
  impl().read_result();
  impl().hooks.on_update.add({apply, Timing::late}, state);
  rates.add_factor(state, current);
  apply();
  undo.release();
  return state;
}

void Plugin::without_schedules(const std::function<void()>& scheduler) {
  impl().rates.without_factors(scheduler);
}

HookHandle Plugin::add_sampler(const samplers::DistributedSampler& sampler,
                               const std::string& name) {
  const auto& options = sampler.options();
  detail::require(options.rank == world().rank() && options.world_size == world().size(),
                  "the sampler was made for rank ", options.rank, " of ", options.world_size,
                  " but this is rank ", world().rank(), " of ", world().size(),
                  ", so ranks would repeat each other's data; give it {.rank = world.rank(), "
                  ".world_size = world.size()}");
  // Copies share their position.
  const auto copy = std::make_shared<samplers::DistributedSampler>(sampler);
  const auto handle = std::make_shared<HookHandle>();
  const auto watcher = closing_watcher(impl().run, copy, "state/" + name + "/", handle);
  const auto dealer = dealer_for(impl(), sampler);
  samplers::SamplerAccess::watch(sampler, watcher);
  const HookHandle state = *handle = add_state(
      name,
      {.save =
           [copy, watcher, dealer] {
             return StateDict{.values = {{"position", copy->state()}}};
           },
       .check = [copy](const StateDict& stored) { copy->check_state(stored_position(stored)); },
       .load = [copy](const StateDict& stored) { copy->load_state(stored_position(stored)); },
       .rescue = Rescue::position});
  std::istringstream words(samplers::describe_order(options));
  for (std::string key, value; std::getline(words >> std::ws, key, '=') >> value;) {
    impl().hooks.settings.add(
        {c10::str(key, " of sampler '", name, "'"), [value] { return value; }}, state);
  }
  // Later, a rank with no item in a last batch may well be an epoch ahead.
  impl().hooks.settings.add({c10::str("epoch of sampler '", name, "'"),
                             [copy] { return std::to_string(copy->epoch()); }, false},
                            state);
  return state;
}

}  // namespace lockstep

#include "shares.h"

#include <ATen/CPUGeneratorImpl.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/circumstances.h>
#include <lockstep/ddp/sync_batch_norm.h>
#include <lockstep/training/detail/model/buffer_copies.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>

namespace lockstep::detail {
namespace {

/// The plugin that is between the start of a step's first share and the end of its last.
std::atomic<const Shares*> busy_plugin = nullptr;

void refuse_sync_norms(const torch::nn::Module& module) {
  require(module.as<ddp::SyncBatchNormImpl>() == nullptr,
          "SyncBatchNorm mixes the shares that run at the same time, so its result depends on the "
          "number of ranks; use BatchNorm, or leave shares at 0");
  for (const auto& child : module.children()) refuse_sync_norms(*child);
}

std::uint64_t parse_seed(const std::string& text) {
  std::uint64_t seed = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), seed).ec != std::errc())
    throw CheckpointError("the seed of its shares is no number");
  return seed;
}

}  // namespace

Shares::Shares(World world, Workspace& work, Step& step, const CallSite& site)
    : world_(std::move(world)),
      work_(work),
      step_(step),
      pinned_(pin_circumstances(world_.device())),
      routed_(route_dropout([this] { return stream(c10::GradMode::is_enabled()).enter(); })) {
  for (const NamedModel& model : work.parameters.models()) {
    if (const auto* module = std::get_if<torch::nn::Module*>(&model.module.source()))
      refuse_sync_norms(**module);
  }
  const std::uint64_t own = at::detail::getDefaultCPUGenerator().current_seed();
  // A GAN's two plugins have one seed.
  Hash seed;
  seed.add(own);
  for (const NamedTensor& entry : work.parameters.parameters())
    seed.add(entry.name).add(hash_all(entry.tensor.sizes()));
  seed_ = parse_seed(world_.broadcast(std::to_string(seed.value()), 0, site));
  restart();
}

Shares::~Shares() {
  set_busy(false);
}

void Shares::set_busy(bool is_busy) const {
  const Shares* expected = is_busy ? nullptr : this;
  busy_plugin.compare_exchange_strong(expected, is_busy ? this : nullptr);
}

void Shares::rest() {
  held_.reset();
  set_busy(is_under_way_);
}

void Shares::begin_backward() {
  is_under_way_ = true;
  set_busy(true);
}

std::uint64_t Shares::common_state() const {
  Hash state;
  for (const NamedTensor& entry : work_.parameters.parameters())
    state.add(entry.revision).add(entry.tensor.is_inference() ? 0 : entry.tensor._version());
  for (const double option : read_options(work_.parameters.optimizers()))
    state.add(std::bit_cast<std::uint64_t>(option));
  return state.value();
}

const KeyedStream& Shares::stream(bool trains) {
  auto& stream = streams_.at(trains || held_ ? 0 : 1);
  if (stream) return *stream;
  Hash key;
  key.add(seed_).add(step_.progress().steps).add(step_.share()).add(&stream - streams_.data());
  return stream.emplace(key.value(), world_.device());
}

void Shares::note_start() {
  if (step_.accumulating() || is_under_way_ || std::exchange(knows_start_, true)) return;
  copy_buffers_into(at_start_, work_.parameters.buffers(), world_.device());
}

void Shares::restart() {
  rest();
  streams_ = {};
  knows_start_ = false;
  note_start();
  knows_start_ = false;
}

void Shares::begin() {
  if (held_) return note_start();
  // Whatever ran since the last share, such as a validation, was no part of this one.
  streams_[0].reset();
  knows_start_ = false;
  step_.accumulating() ? put_back(at_start_) : note_start();
  held_.emplace(stream(true).enter());
  set_busy(true);
}

bool Shares::deal(std::int64_t turn, bool opens) {
  was_given_up_ = turn > 0 && !step_.accumulating() && (was_given_up_ || opens);
  if (was_given_up_) return false;
  dealt_turn_ = turn;
  knows_start_ = false;
  begin();
  return true;
}

Scope Shares::forward() {
  if (torch::autograd::get_current_graph_task_id() >= 0) return Scope(nullptr);
  if (c10::GradMode::is_enabled()) note_start();
  return stream(c10::GradMode::is_enabled()).enter();
}

void Shares::put_back(const std::vector<NamedTensor>& buffers) const {
  put_buffers_back(buffers, work_.parameters.buffers(), world_.device());
}

void Shares::describe(Occasion occasion, Report& report) {
  if (occasion == Occasion::step) report.settings.merge(facts());
}

void Shares::end_share(std::int64_t turn) {
  const Shares* busy = busy_plugin;
  const bool is_last = turn + 1 >= work_.config.options.accumulation_steps;
  is_under_way_ = !is_last;
  rest();
  streams_ = {};
  if (turn == 0 && !is_last && world_.is_main())
    copy_buffers_into(after_first_, work_.parameters.buffers(), world_.device());
  if (turn > 0 || !is_last) put_back(is_last ? after_first_ : at_start_);

  const auto before = std::exchange(host_progress_, generators_progress(world_.device()));
  require(busy == nullptr || busy == this,
          "another plugin is in the middle of its shares, so which of them see this step depends "
          "on the number of ranks. Take each plugin through all of its shares in turn, with "
          "share() in place of add_sampler()");
  require(std::exchange(dealt_turn_, std::nullopt).value_or(turn) == turn,
          "the sampler and the step are at different shares; call step() once for each batch that "
          "the sampler gives");
  require(turn == 0 || before.first != host_progress_.first || before == host_progress_,
          "random numbers were drawn between the shares of a step, so later ones depend on the "
          "number of ranks. Draw them in a forward, or between share() and step(), or in a data "
          "set from the sampler's random()");
  if (turn == 0 && is_last) return;
  // On a GPU the last step's hooks may have yet to set the rates.
  step_.read_result();
  const std::uint64_t state = common_state();
  require(std::exchange(common_state_, state) == state || turn == 0,
          "a weight or an optimizer's option changed between the shares of a step, so the result "
          "depends on the number of ranks. Do that once for each step, after `if "
          "(plugin.step().accumulating()) continue;`");
}

void Shares::reset() {
  dealt_turn_.reset();
  was_given_up_ = true;
  if (std::exchange(is_under_way_, false)) put_back(at_start_);
  restart();
}

SharedSettings Shares::facts() const {
  SharedSettings all = circumstances(world_.device());
  all["the number of shares"] = std::to_string(work_.config.options.shares);
  return all;
}

StateHooks Shares::state() {
  const auto save = [this] {
    StateDict state{.values = facts()};
    state.values["seed"] = std::to_string(seed_);
    return state;
  };
  const auto check = [](const StateDict& state) {
    if (state.values.contains("seed")) parse_seed(state.values.at("seed"));
  };
  const auto load = [this](const StateDict& state) {
    if (state.values.contains("seed")) seed_ = parse_seed(state.values.at("seed"));
    restart();
    for (const auto& [name, now] : facts()) {
      const auto then = state.values.find(name);
      if (!world_.is_main() || then == state.values.end() || then->second == now) continue;
      work_.config.log(c10::str(name, " was ", nlohmann::json(then->second).dump(),
                                " and is now \"", now,
                                "\", so the run goes on with other bits than it would have had"));
    }
  };
  return {save, check, load, Rescue::settled};
}

}  // namespace lockstep::detail

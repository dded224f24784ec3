#include "shares.h"

#include <ATen/CPUGeneratorImpl.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/circumstances.h>
#include <lockstep/ddp/sync_batch_norm.h>
#include <lockstep/training/detail/model/buffer_copies.h>
#include <torch/csrc/autograd/graph_task.h>

#include <charconv>
#include <nlohmann/json.hpp>

namespace lockstep::detail {
namespace {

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
  seed_ = parse_seed(world_.broadcast(std::to_string(own), 0, site));
  restart();
}

const KeyedStream& Shares::stream(bool trains) {
  auto& stream = streams_.at(trains || held_ ? 0 : 1);
  if (stream) return *stream;
  Hash key;
  key.add(seed_).add(step_.progress().steps).add(step_.share()).add(&stream - streams_.data());
  // A GAN's two plugins have one seed.
  return stream.emplace(key.add(work_.parameters[0].name).value(), world_.device());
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
  note_start();
  if (!held_) held_.emplace(stream(true).enter());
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
  rest();
  streams_ = {};
  const bool is_last = turn + 1 >= work_.config.options.accumulation_steps;
  is_under_way_ = !is_last;
  if (turn == 0 && !is_last && world_.is_main())
    copy_buffers_into(after_first_, work_.parameters.buffers(), world_.device());
  if (turn > 0 || !is_last) put_back(is_last ? after_first_ : at_start_);

  const auto before = std::exchange(host_progress_, generators_progress(world_.device()));
  require(std::exchange(dealt_turn_, std::nullopt).value_or(turn) == turn,
          "the sampler and the step are at different shares; call step() once for each batch that "
          "the sampler gives");
  require(turn == 0 || before.first != host_progress_.first || before == host_progress_,
          "random numbers were drawn between the shares of a step, so later ones depend on the "
          "number of ranks. Draw them in a forward, or between share() and step(), or in a data "
          "set from the sampler's random()");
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

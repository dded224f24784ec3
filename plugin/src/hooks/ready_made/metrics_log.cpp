#include <ATen/ops/tensor.h>
#include <lockstep/core/detail/cpu_copy.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/plugin/hooks.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep::hooks {
namespace {

using detail::require;

/// Whole numbers have no point, and those that are not finite become null.
nlohmann::ordered_json json_number(double value) {
  const bool whole = std::abs(value) < 1e15 && value == std::trunc(value);
  return whole ? nlohmann::ordered_json(static_cast<std::int64_t>(value))
               : nlohmann::ordered_json(value);
}

/// Collective. All ranks' terms, in an order that does not depend on who had which.
std::vector<std::array<double, 3>> all_in_one_order(const World& world,
                                                    const std::vector<std::array<double, 3>>& own) {
  using Term = std::array<double, 3>;
  std::string bytes;
  for (const std::string& part : world.all_gather(
           std::string(reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Term)),
           "MetricsLog"))
    bytes += part;
  std::vector<Term> all(bytes.size() / sizeof(Term));
  std::ranges::copy(bytes, reinterpret_cast<char*>(all.data()));
  // By their bits, since NaN has no place among numbers.
  std::ranges::sort(
      all, {}, [](const Term& term) { return std::bit_cast<std::array<std::uint64_t, 3>>(term); });
  return all;
}

}  // namespace

struct MetricsLog::Line {
  struct Term {
    std::ptrdiff_t metric;
    std::int64_t count;
    detail::CpuCopy value;
  };
  std::vector<Term> terms;
  double rate = NAN;
  std::optional<StepResult> result;
};

MetricsLog::MetricsLog(Plugin& plugin, std::vector<std::string> names,
                       std::function<void(const std::string&)> sink, Timing timing)
    : plugin_(plugin),
      names_(std::move(names)),
      sink_(std::move(sink)),
      timing_(timing),
      current_(std::make_shared<Line>()) {
  std::vector<std::string> taken{"step", "grad_norm", "loss_scale", "skipped"};
  for (const auto& name : names_) {
    const bool plain = std::none_of(
        name.begin(), name.end(), [](unsigned char c) { return c == '"' || c == '\\' || c < ' '; });
    require(plain && std::count(taken.begin(), taken.end(), name) == 0, "the metric name '", name,
            "' is taken, or has a quote, backslash or control character; choose another");
    taken.push_back(name);
  }
  const HookHandle hook = plugin.on_step([this](const StepResult& result) {
    try {
      end_step(result);
    } catch (const DistributedError& error) {
      // Any other has ended the world, so the step throws it next. This hook has changed nothing
      // that a rescue would save.
      if (dynamic_cast<const PeerError*>(&error) != nullptr) throw;
    }
  });
  hooks_.add(hook);
  hooks_.add(plugin.before_step([this] {
    if (plugin_.optimizers().empty()) return;
    const auto& groups = plugin_.optimizers()[0].get().param_groups();
    if (!groups.empty()) current_->rate = groups[0].options().get_lr();
  }));
  hooks_.add(plugin.require_same("MetricsLog", c10::str("{", c10::Join(", ", names_),
                                                        timing == Timing::late ? "}, late" : "}")));
}

void MetricsLog::record(const std::string& name, const at::Tensor& value, std::int64_t count) {
  const auto found = std::find(names_.begin(), names_.end(), name);
  require(found != names_.end(), "'", name, "' is no metric of this log; it has ",
          detail::list_names(names_, 20));
  require(count >= 0, "metric '", name, "' was given a count of ", count, "; it must be 0 or more");
  if (count == 0) return;
  require(value.defined() && value.numel() == 1, "metric '", name, "' must have one element");
  // Queued ahead of the step's status, so it has arrived whenever that has.
  current_->terms.push_back({found - names_.begin(), count, detail::CpuCopy(value)});
}

void MetricsLog::end_step(const StepResult& result) {
  const auto line = std::exchange(current_, std::make_shared<Line>());
  line->result = result;
  {
    // The other ranks keep this line whatever the sink does.
    const Scope kept([&] { finished_ = line; });
    write_finished();
  }
  if (timing_ == Timing::prompt || !result.is_late()) {
    write_finished();
  }
}

void MetricsLog::flush(const CallSite& site) {
  // Joined ranks would serve the mean without their values. They refuse this call instead.
  plugin_.world().barrier({"MetricsLog::flush()", site.file, site.line});
  const auto line = take_finished();
  plugin_.world().on_main(
      [&] {
        if (line) sink_(*line);
      },
      site);
}

void MetricsLog::write_finished() {
  if (const auto line = take_finished()) sink_(*line);
}

/// Collective. Only rank 0 gets the line.
std::optional<std::string> MetricsLog::take_finished() {
  const auto finished = std::exchange(finished_, nullptr);
  if (!finished) return std::nullopt;
  const StepResult& result = *finished->result;
  // Each is a metric, a total and a count.
  std::vector<std::array<double, 3>> terms;
  for (const Line::Term& term : finished->terms) {
    const auto count = static_cast<double>(term.count);
    const double value = *term.value.get().to(c10::kDouble).const_data_ptr<double>();
    terms.push_back({static_cast<double>(term.metric), value * count, count});
  }
  const World& world = plugin_.world();
  const bool has_shares = plugin_.shares() > 0;
  if (has_shares) terms = all_in_one_order(world, terms);
  std::vector<double> numbers(2 * names_.size());
  for (const auto& [metric, total, count] : terms) {
    numbers[2 * static_cast<std::size_t>(metric)] += total;
    numbers[2 * static_cast<std::size_t>(metric) + 1] += count;
  }
  at::Tensor means = at::tensor(numbers, c10::kDouble);
  // One collective for all: the ratio of two means over ranks is the ratio of the sums.
  if (!has_shares) means = world.mean(means, 1, "MetricsLog");
  if (!plugin_.world().is_main()) return std::nullopt;
  nlohmann::ordered_json line{{"step", result.step()}};
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const double* pair = means.const_data_ptr<double>() + 2 * i;
    line[names_[i]] = json_number(pair[0] / pair[1]);
  }
  if (!line.contains("lr")) line["lr"] = json_number(finished->rate);
  line["grad_norm"] = json_number(result.grad_norm());
  line["loss_scale"] = json_number(result.loss_scale());
  line["skipped"] = result.skipped();
  return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lockstep::hooks

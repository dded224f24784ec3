#include "training/compare.h"

#include <algorithm>

#include "training/batch_loss.h"
#include "training/replica.h"
#include "training/stock.h"

// Training is chaotic: runs that differ only in rounding part within some tens of steps. So there
// are two trials. In the first, both sides train freely and only the early steps are judged. In the
// second, stock LibTorch shadows the ranks: it computes gradients from their weights, and weights
// from their gradients, so that no difference can grow and the tolerances stay tight throughout.
// With shares there is no rounding to allow for: Lockstep on one device must give the same bits.

namespace lockstep::vocoder {
namespace {

constexpr int64_t kEarlySteps = 10;
constexpr int64_t kGradientProbes = 3;

struct Tolerances {
  double early_loss, early_weights, update;
};

Tolerances tolerances_at(const std::string& opt_level) {
  if (opt_level == "O0") return {.early_loss = 1e-4, .early_weights = 1e-2, .update = 1e-4};
  if (opt_level == "O3") return {.early_loss = 5e-2, .early_weights = 0.5, .update = 5e-2};
  return {.early_loss = 1e-2, .early_weights = 0.2, .update = 1e-4};
}

using Weights = std::vector<at::Tensor>;

Weights copy_of(const Weights& weights) {
  Weights copy;
  for (const auto& weight : weights)
    copy.push_back(weight.detach().to(at::kFloat, false, /*copy=*/true));
  return copy;
}

/// How much two sets of weights differ, relative to how far `expected` has moved from `start`.
double change_error(const Weights& start, const Weights& actual, const Weights& expected) {
  RelativeError error;
  for (size_t n = 0; n < start.size(); ++n) error.add(actual[n] - start[n], expected[n] - start[n]);
  return error.value();
}

double gradient_error(const Gradients& actual, const Gradients& expected) {
  RelativeError error;
  for (size_t n = 0; n < actual.size(); ++n) error.add(actual[n], expected[n]);
  return error.value();
}

/// Collective. How many tensors differ from rank 0's in any bit, on the rank with the most.
double unequal_tensors(const World& world, const Weights& tensors) {
  double unequal = 0;
  for (const auto& tensor : tensors) {
    const auto mine = tensor.detach().flatten().view(at::kByte);
    const auto first = mine.clone();
    world.broadcast(first);
    if (!mine.equal(first)) ++unequal;
  }
  const auto most = at::scalar_tensor(unequal, at::kDouble);
  world.all_reduce(most, ReduceOp::max);
  return most.item<double>();
}

class Comparer {
 public:
  Comparer(const World& world, const Settings& settings, const Corpus& corpus, const Log& log)
      : world_(world),
        settings_(settings),
        corpus_(corpus),
        log_(log),
        tolerances_(tolerances_at(settings.opt_level)),
        early_steps_(std::min(kEarlySteps, settings.steps)) {}

  Comparison run() {
    result_.is_exact = settings_.shares > 0;
    const Weights trained = train_freely(world_, result_.lockstep);
    if (settings_.shares > 0) {
      world_.on_main([&] { train_alone(trained); });
    } else {
      world_.on_main([this] { train_stock(); });
      train_shadowed();
    }
    result_.checks.push_back({"replicas: tensors not bitwise equal", unequal_, 0});
    result_.passed = world_.broadcast(all_passed(result_.checks) ? "passed" : "") == "passed";
    return result_;
  }

 private:
  void announce(const std::string& stage) const {
    if (world_.is_main()) log_(stage);
  }

  double rate(double seconds) const {
    return static_cast<double>(settings_.steps * settings_.batch_size) / seconds;
  }

  void check_replicas(Replica& replica) {
    const World& world = replica.plugin().world();
    unequal_ = std::max({unequal_, unequal_tensors(world, replica.model().parameters()),
                         unequal_tensors(world, replica.plugin().master_params())});
  }

  /// The steps that `train` takes, and nothing else. With shares, returns the weights.
  Weights train_freely(const World& world, Trajectory& trajectory) {
    const bool is_ours = &trajectory == &result_.lockstep;
    Batches batches(corpus_, settings_, world.rank(), world.size());
    Replica replica(world, settings_, /*quiet=*/true);
    Plugin& plugin = replica.plugin();
    plugin.add_sampler(batches.sampler());
    if (is_ours) {
      result_.description = replica.description();
      half_ = plugin.half_dtype();
      for (const auto& weight : replica.model().parameters())
        types_.push_back(weight.scalar_type());
      announce(result_.description);
      announce("training " + count_of(settings_.steps, "step") + " with Lockstep");
    }
    replica.initialize(batches);
    BatchLoss batch_loss(plugin, settings_.batch_size);
    StepTimes times;
    Stopwatch watch;
    batches.feed([&](const Examples& share) {
      times.data += watch.lap();
      const auto local_loss = replica.backward(share, times);
      watch.lap();
      const at::Tensor loss = batch_loss.add(local_loss, std::ssize(share));
      const StepResult step = plugin.step();
      times.update += watch.lap();
      if (step.accumulating()) return true;
      const auto number = static_cast<double>(step.step());
      trajectory.losses.push_back({number, loss.item<double>()});
      trajectory.grad_norms.push_back({number, step.grad_norm()});
      times.update += watch.lap();
      if (is_ours) result_.loss_scales.push_back({number, step.loss_scale()});
      if (is_ours && step.skipped()) result_.skips.push_back(result_.loss_scales.back());
      if (world.is_main() && step.step() == early_steps_ && settings_.shares == 0)
        early_weights_ = copy_of(plugin.master_params());
      watch.lap();
      return step.step() < settings_.steps;
    });
    check_replicas(replica);
    trajectory.samples_per_second = rate(times.training());
    if (is_ours) result_.phases = times.per_step(settings_.steps);
    return settings_.shares > 0 ? copy_of(plugin.master_params()) : Weights();
  }

  void train_alone(const Weights& trained) {
    announce("training the same steps on one device");
    const Weights alone = train_freely(World({.device = world_.device()}), result_.stock);
    const auto differing = [](const auto& ours, const auto& theirs, const auto& bytes) {
      double count = 0;
      for (size_t n = 0; n < ours.size(); ++n)
        count += bytes(ours[n]).equal(bytes(theirs[n])) ? 0 : 1;
      return count;
    };
    const auto of_weight = [](const at::Tensor& weight) {
      return weight.flatten().view(at::kByte);
    };
    const auto of_point = [&](const Point& point) {
      return of_weight(at::scalar_tensor(point.value, at::kDouble));
    };
    result_.checks.push_back({"steps whose loss differs from one device's in any bit",
                              differing(result_.lockstep.losses, result_.stock.losses, of_point),
                              0});
    result_.checks.push_back({"weights that differ from one device's in any bit",
                              differing(trained, alone, of_weight), 0});
  }

  void train_stock() {
    announce("training the same steps in one process with stock LibTorch in fp32");
    Batches batches(corpus_, settings_, 0, 1);
    StockTrainer stock(settings_, batches, world_.device());
    const Weights start = copy_of(stock.parameters());
    double losses = 0;
    Check weights{"weight change after " + count_of(early_steps_, "step"), 0,
                  tolerances_.early_weights, "relative L2"};
    double seconds = 0;
    int64_t step = 0;
    Stopwatch watch;
    batches.feed([&](const Examples& batch) {
      const auto number = static_cast<double>(++step);
      const double loss = stock.backward(batch);
      result_.stock.losses.push_back({number, loss});
      // A step that overflowed in fp16 is left out here too.
      if (!was_skipped(step)) result_.stock.grad_norms.push_back({number, stock.step()});
      seconds += watch.lap();
      if (step <= early_steps_)
        losses = worse(losses, std::abs(loss - result_.lockstep.losses[step - 1].value));
      if (step == early_steps_) {
        weights.difference =
            change_error(start, std::exchange(early_weights_, {}), stock.parameters());
        if (half_) {
          const double drift = change_error(start, stock_in_half(batches), stock.parameters());
          weights.remark += "; stock autocast's is " + significant(drift, 2);
        }
      }
      watch.lap();
      return step < settings_.steps;
    });
    result_.stock.samples_per_second = rate(seconds);
    const std::string early = count_of(early_steps_, "step");
    result_.checks.push_back(
        {"loss over the first " + early, losses, tolerances_.early_loss, "largest, absolute"});
    result_.checks.push_back(weights);
  }

  bool was_skipped(int64_t step) const {
    return std::ranges::count(result_.skips, static_cast<double>(step), &Point::step) > 0;
  }

  /// Stock LibTorch's weights after the early steps in the ranks' types. Adam makes a full step of
  /// a gradient that is mostly rounding, so how far half precision drifts depends on model and
  /// data.
  Weights stock_in_half(const Batches& batches) const {
    StockTrainer stock(settings_, batches, world_.device());
    for (int64_t step = 1; step <= early_steps_; ++step) {
      if (was_skipped(step)) continue;
      const StockPrecision precision{half_, result_.loss_scales[step - 1].value, world_.size()};
      stock.set_gradients(
          stock_gradients(settings_, rounded(stock.parameters()), batches.global(step), precision));
      stock.step();
    }
    return stock.parameters();
  }

  /// In the types that the ranks' model has.
  Weights rounded(Weights weights) const {
    for (size_t n = 0; n < weights.size(); ++n) weights[n] = weights[n].detach().to(types_[n]);
    return weights;
  }

  void train_shadowed() {
    announce(
        "training again, with stock LibTorch checking gradients and updates from equal weights");
    Batches batches(corpus_, settings_, world_.rank(), world_.size());
    Replica replica(world_, settings_, /*quiet=*/true);
    Plugin& plugin = replica.plugin();
    replica.initialize(batches);
    std::optional<StockTrainer> shadow;
    Weights start;
    world_.on_main([&] {
      shadow.emplace(settings_, batches, world_.device());
      start = copy_of(plugin.master_params());
      shadow->set_weights(start);
    });

    int64_t probes = 0;
    batches.feed([&](const Examples& share) {
      StepTimes untimed;
      replica.backward(share, untimed);
      plugin.finalize_gradients();
      world_.on_main([&] {
        const int64_t step = plugin.steps() + 1;
        const auto gradients = final_gradients(plugin);
        if (!gradients) return;
        // Spread over the run, and put off by a step that overflows.
        if (const int64_t due = step * kGradientProbes / settings_.steps; due > probes) {
          probes = due;
          check_gradient(replica, *gradients, batches.global(step), step);
        }
        shadow->set_gradients(*gradients);
        shadow->step();
        // Without masters, each update is rounded to its weight's type.
        if (settings_.opt_level == "O3") shadow->set_weights(rounded(shadow->parameters()));
      });
      return plugin.step().step() < settings_.steps;
    });
    check_replicas(replica);

    if (!world_.is_main()) return;
    if (probes == 0) {
      result_.checks.push_back(
          {"gradient", NAN, 0, "every step due for it overflowed; raise --steps"});
    }
    result_.checks.push_back(
        {"weight change after " + count_of(settings_.steps, "step") + ", from equal gradients",
         change_error(start, plugin.master_params(), shadow->parameters()), tolerances_.update,
         "relative L2"});
  }

  /// A copy, or nothing if the step will be skipped.
  static std::optional<Gradients> final_gradients(Plugin& plugin) {
    Gradients gradients;
    for (const auto& master : plugin.master_params()) {
      const auto& gradient = master.grad();
      if (gradient.defined() && !gradient.isfinite().all().item<bool>()) return std::nullopt;
      gradients.push_back(gradient.defined() ? copy_of({gradient})[0] : gradient);
    }
    return gradients;
  }

  /// In half precision, Lockstep may be twice as far from fp32 as stock LibTorch is when it adds up
  /// the ranks' shares in that type.
  void check_gradient(Replica& replica, const Gradients& gradients, const Examples& batch,
                      int64_t step) {
    Plugin& plugin = replica.plugin();
    const Gradients exact = stock_gradients(settings_, copy_of(plugin.master_params()), batch);
    Check check{c10::str("gradient at step ", step, ", from equal weights"),
                gradient_error(gradients, exact), 1e-5, "relative L2"};
    if (half_) {
      const Gradients in_half = stock_gradients(settings_, replica.model().parameters(), batch,
                                                {half_, plugin.loss_scale(), world_.size()});
      check.tolerance = std::max(2 * gradient_error(in_half, exact), check.tolerance);
      check.remark += "; twice stock autocast's";
    }
    result_.checks.push_back(check);
  }

  World world_;
  const Settings& settings_;
  const Corpus& corpus_;
  const Log& log_;
  Tolerances tolerances_;
  int64_t early_steps_;
  std::optional<at::ScalarType> half_;
  std::vector<at::ScalarType> types_;
  Weights early_weights_;
  double unequal_ = 0;
  Comparison result_;
};

}  // namespace

Comparison compare(const World& world, const Settings& settings, const Corpus& corpus,
                   const Log& log) {
  if (settings.steps < 2) {
    throw UsageError("--steps must be at least 2: at step 1 nearly all of the gradient is zero");
  }
  // A config file may come from a run. The checks read the masters, so they must be whole.
  Settings whole = settings;
  whole.shard_optimizer = whole.shard_gradients = whole.compact_masters = whole.compact_moments =
      false;
  return Comparer(world, whole, corpus, log).run();
}

}  // namespace lockstep::vocoder

// Which guards and transfers each meeting has. What they do is in their own files.

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/ddp/detail/random_streams.h>
#include <lockstep/ddp/detail/replicas.h>
#include <lockstep/training/detail/model/optimizers.h>

#include "alignment.h"
#include "drift_guard.h"
#include "guards.h"
#include "reducer.h"
#include "reports/pace_report.h"
#include "reports/unused_report.h"
#include "shares/share_sum.h"

namespace lockstep::detail {
namespace {

std::uint64_t hash_settings(const Report& report) {
  Hash hash;
  for (const auto& [name, value] : report.settings) hash.add(name).add(value);
  for (const auto& [order, rank, trained] : report.samplers.samplers) hash.add(order).add(trained);
  return hash.add(hash_all(report.samplers.epochs)).value();
}

/// Returns what gives each fp32 or half tensor back the type that it has now. One with a master
/// gets it back from its owner.
std::function<void()> type_restorer(const Parameters& parameters) {
  const auto is_mixed = [](const at::Tensor& tensor) {
    return tensor.scalar_type() == c10::kFloat || is_half(tensor.scalar_type());
  };
  std::vector<std::pair<at::Tensor, c10::ScalarType>> types;
  for (const auto* list : {&parameters.parameters(), &parameters.buffers()}) {
    for (const NamedTensor& entry : *list) {
      if (is_mixed(entry.tensor) && !entry.tensor.key_set().has(kMasterKey))
        types.emplace_back(entry.tensor, entry.tensor.scalar_type());
    }
  }
  return [is_mixed, types = std::move(types)] {
    for (const auto& [tensor, dtype] : types) {
      if (tensor.scalar_type() != dtype && is_mixed(tensor))
        tensor.set_data(tensor.detach().to(dtype));
    }
  };
}

class WorldReplicas final : public Replicas {
 public:
  WorldReplicas(World world, Workspace& of, const CallSite& site)
      : Replicas(of), world_(std::move(world)) {
    require(parameters_.device() == world_.device(), "the model is on ", parameters_.device(),
            " but this rank's device is ", world_.device(),
            "; call model->to(world.device()) before attaching");
    require_same(channel_, describe_setup(work), {"attaching to a model", site}, "at start-up",
                 "build the same model, optimizer and options on every rank");
    drift_.start();
    streams_.emplace(keep_streams_apart(world_));
  }
  ~WorldReplicas() override { channel_.withdraw(number_); }

  void admit(Participant& member) override {
    member_ = &member;
    number_ = channel_.enroll(member);
  }
  void check() const override { channel_.check(); }
  void await_abort_check() override { channel_.await_abort_check(); }
  /// A graph may also hide such a sum, as when its backward recomputes the forward.
  bool overlaps() const override {
    return options_.overlap && channel_.live_sums == 0 && channel_.forward_sums == sums_before_;
  }

  void repair_others(const double* overflow) override {
    for (const auto& [number, member] : channel_.members()) {
      if (member != member_) member->repair_buffers(overflow);
    }
  }

  Verdict meet(Occasion occasion, const std::function<Report()>& ask,
               const CallSite& site) override {
    Report report;
    options_copied_ = false;
    sum_ = channel_.meet_with(call(occasion, site), [&] {
      report = ask();
      return own_ = make_entry(occasion, report);
    });
    Verdict verdict{
        .sum = sum_.summary, .host_failed = sum_.failed > 0, .any_joined = sum_.joined > 0};
    if (verdict.host_failed) return verdict;
    try {
      reconcile(channel_, work, own_, sum_, verdict);
      if (occasion == Occasion::step) agree_on_step(report, verdict);
    } catch (...) {
      verdict.refusal = std::current_exception();
    }
    return verdict;
  }

  void average(const std::function<void(BackwardListener*)>& backward) override {
    channel_.size() > 1 ? reducer_.run(backward) : Peers::average(backward);
  }

  void add_shares(std::optional<std::int64_t> turn, bool is_last,
                  const std::exception_ptr& failure) override {
    shares_.add(turn, is_last, failure);
  }

  void before_update() override {
    share_buffers();
    sums_before_ = channel_.forward_sums;
    drift_.end_step();
    unused_.observe();
    pace_.observe(sum_.joined > 0);
  }

  void share_buffers() override {
    // With shares, rank 0 has those of share 0, whether or not that ran a backward.
    const bool has_shares = work.config.options.shares > 0;
    if (options_.broadcast_buffers)
      copy_buffers(world_, parameters_, own_, has_shares ? StepHeader() : sum_);
  }

  void share_gradients(const Indices& indices) override {
    std::vector<at::Tensor> gradients;
    for (const std::size_t i : indices) gradients.push_back(work.gradients[i]);
    broadcast_tensors(world_, gradients, leader_);
  }

  at::Tensor queue_abort_check() override { return channel_.abort_check.queue(); }

  void gather_shards(const Indices& indices, const std::vector<at::Tensor>& wholes) override {
    if (!indices.empty()) exchange_shards(world_, work.layout, indices, wholes);
  }

  void add_up(const at::Tensor& values) override {
    if (channel_.size() > 1) channel_.all_reduce(values, ReduceOp::sum);
  }

  /// LibTorch's own operators round differently on unlike machines.
  void align(const Indices& results, bool differ) override {
    if (differ || aligns()) broadcast_weights(world_, parameters_, results, 0);
  }

  std::vector<std::string> gather(const std::string& text, const CallSite& site) override {
    return world_.all_gather(text, {"", site.file, site.line});
  }

  bool any_failed(const HostCode& host, const std::string& what, const CallSite& site) override {
    const Call header = what.empty() ? call(Occasion::conclusion, site) : Call{name(what), site};
    return channel_.meet(header, [&] { return Channel::Counts{host.failed() ? 1 : 0}; })[0] > 0;
  }

  std::exception_ptr recover(const HostCode& host, const Optimizers& interrupted) override {
    // Its save() may not cover all that it keeps.
    optimizers_differ_ = optimizers_differ_ || !interrupted.empty();
    copy_from_sound_rank(world_, parameters_, host.failed(), channel_.joined() && !options_copied_,
                         interrupted);
    // A hook may also have left state that is not copied, such as moments, different.
    drift_.watch();
    const bool all_failed = channel_.lowest_rank(!host.failed()) == channel_.size();
    const auto error = channel_.blame(host.failure(), "a hook or an optimizer threw",
                                      "all ranks took the same weights and options, and discarded "
                                      "any gradients");
    if (!error) return nullptr;
    if (host.failure() && (all_failed || !channel_.joined())) return host.failure();
    // A joined rank goes on serving, so its host would never hear of it.
    if (host.failure()) channel_.log(error->what());
    return std::make_exception_ptr(*error);
  }

  void initialize(const std::function<void()>& action, const CallSite& site) override {
    // If it throws halfway, the next step finds what rank 0 has written.
    drift_.expect_initialisation();
    {
      // Autocast may make what the action computes half.
      const Scope typed = work.cleanups.at_end(type_restorer(parameters_));
      channel_.initializing = true;
      const Scope done([&] { channel_.initializing = false; });
      world_.on_main(action, site);
    }
    work.cleanups.finish();
    work.refresh(Look::models);
    auto lines = describe_shapes("parameter", parameters_.parameters());
    std::ranges::move(describe_shapes("buffer", parameters_.buffers()), std::back_inserter(lines));
    require_same(channel_, lines, {name("the end of initialize()"), site}, "after initialize()",
                 "register and size tensors on all ranks, and only fill them in there");
    drift_.start();
  }

  void compare(const std::string& what, std::int64_t steps, const CallSite& site) override {
    drift_.compare({name(what), site}, steps);
  }

  void require_alike(const std::string& what, const std::vector<std::string>& lines,
                     const std::string& remedy, const CallSite& site) override {
    require_same(channel_, lines, {name(what), site}, "in " + what, remedy);
  }

  at::Tensor bucket_orders(const CallSite& site) override {
    return at::stack(world_.all_gather(at::tensor(reducer_.bucket_order(), c10::kLong), site));
  }

  at::Tensor own_bucket_orders() override {
    return at::tensor(reducer_.bucket_order(), c10::kLong).expand({world_.size(), -1});
  }

  void set_bucket_orders(const at::Tensor& all) override {
    if (all.scalar_type() != c10::kLong || all.dim() != 2 || all.size(0) != world_.size()) return;
    // The order must be the same on all ranks, whatever the file says.
    const auto row = [&](int rank) {
      const at::Tensor values = all[rank].contiguous();
      return std::vector(values.const_data_ptr<std::int64_t>(),
                         values.const_data_ptr<std::int64_t>() + values.numel());
    };
    reducer_.set_bucket_order(row(0), row(world_.rank()));
  }

 private:
  bool aligns() const { return !sum_.machine.unanimous() || optimizers_differ_; }

  bool lags() const { return work.config.deferred || !parameters_.device().is_cpu(); }

  std::string name(const std::string& what) const {
    return number_ == 0 ? what : c10::str(what, " of plugin number ", number_ + 1);
  }

  Call call(Occasion occasion, const CallSite& site) const {
    constexpr std::array kNames{"backward()", "finalize_gradients()", "step()",
                                "the end of the hooks or the optimizer's step"};
    // A tag would keep ranks that serve or follow from matching.
    return {.what = name(kNames.at(static_cast<std::size_t>(occasion))),
            .site = {"", site.file, site.line},
            .kind = static_cast<CallKind>(occasion),
            .subject = number_};
  }

  StepHeader make_entry(Occasion occasion, const Report& report) {
    StepHeader header = make_step_header(channel_, work, report.summary);
    // A round changes no weight, and ranks may serve it from anywhere.
    header.failed = occasion != Occasion::round && member_->host_code().failed();
    if (occasion != Occasion::step) return header;
    if (!channel_.joined()) {
      header.options = Vote::of(hash_optimizers(parameters_));
      if (report.summary.is_final != 0) header.presence = Vote::of(hash_presence(work));
      header.new_settings = hash_settings(report) != compared_settings_;
    }
    if (options_.broadcast_buffers) header.buffers = Vote::of(hash_shapes(parameters_.buffers()));
    header.weights = drift_.vote(report.compare_weights);
    if (channel_.size() > 1 && options_.checksum_every > 0) {
      // Ranks may keep equal compact masters in different forms.
      header.sample = drift_.sample(report.steps, lags(), !work.config.options.compact_masters);
      header.written = parameters_.host_writes() != compared_writes_;
    }
    if (const auto position = stream_position()) header.streams = Vote::of(hash_all(*position));
    header.revised = channel_.size() > 1 && parameters_.revision() != compared_revision_;
    return header;
  }

  /// Throws unless the ranks have the same optimizer state for them. Returns whether they have the
  /// same weights.
  bool agree_on_replacements(const std::string& when) {
    // Shards have different moments, as have ranks that round differently.
    const auto lines = describe_revised(parameters_, [&](const torch::optim::Optimizer& optimizer) {
      return !work.layout.sharded() && (!aligns() || (work.config.fuses && fused_rule(optimizer)));
    });
    if (!channel_.all_equal(hash_all(lines))) {
      explain_lines(
          channel_, lines, true, when,
          "prune and grow moments in the same way on all ranks, or leave that to resize()");
    }
    compared_revision_ = parameters_.revision();
    return drift_.agree_after_replacement();
  }

  void level_streams() {
    const auto own = stream_position();
    std::vector<std::int64_t> furthest = own.value_or(std::vector<std::int64_t>(2));
    channel_.reduce_numbers(furthest, ReduceOp::max);
    if (own) set_stream_position(furthest);
  }

  void agree_on_step(const Report& report, Verdict& verdict) {
    const auto when = [&] { return c10::str("at step ", report.steps + 1); };
    const auto refuse_options = [&](bool vote) {
      explain_lines(channel_, describe_optimizers(parameters_), vote, when(),
                    "change the optimizer's options and groups on all ranks alike, and step a "
                    "scheduler on all of them");
    };
    const bool active = !channel_.joined();
    if (sum_.new_settings > 0) {
      require_same_settings(channel_, active ? report.settings : SharedSettings(), when());
      require_one_batch(channel_, active ? report.samplers : SamplerReport(), when());
      if (active) compared_settings_ = hash_settings(report);
    }
    if (!sum_.streams.unanimous()) level_streams();
    if (!sum_.options.unanimous()) refuse_options(active);
    if (!sum_.buffers.unanimous()) {
      explain_lines(channel_, describe_shapes("buffer", parameters_.buffers()), true, when(),
                    "resize buffers on all ranks alike, or set broadcast_buffers = false");
    }
    if (!sum_.presence.unanimous()) {
      explain_lines(channel_, describe_presence(work), active, when(),
                    "drop or assign final gradients on all ranks alike");
    }
    const bool written = sum_.summary.forward_writes > 0;
    compared_writes_ = parameters_.host_writes();
    if (sum_.written > 0 && lags()) drift_.widen_sample();
    const bool in_doubt = written || !sum_.sample.unanimous() || (sum_.written > 0 && !lags());
    if (!(sum_.revised > 0 ? agree_on_replacements(when())
          : in_doubt       ? drift_.agree()
                           : sum_.weights.unanimous())) {
      drift_.realign(report.steps, written);
      verdict.realigned = true;
      return;
    }
    drift_.accept();

    leader_ = sum_.joined > 0 ? channel_.lowest_rank(active) : 0;
    if (sum_.joined > 0 && !copy_options(channel_, parameters_, leader_)) refuse_options(true);
    options_copied_ = true;
    if (sum_.summary.is_final > 0 && (sum_.joined > 0 || !sum_.machine.unanimous())) {
      verdict.receives = true;
      verdict.to_receive = list_final_gradients(channel_, work, leader_);
    }
  }

  World world_;
  const ddp::Options& options_ = work.config.options.distributed;
  Channel& channel_ = WorldAccess::channel(world_);
  Parameters& parameters_ = work.parameters;
  Reducer reducer_{channel_, work};
  ShareSum shares_{channel_, work};
  DriftGuard drift_{world_, parameters_};
  UnusedReport unused_{channel_, work, options_.report_unused_at};
  PaceReport pace_{channel_};
  Participant* member_ = nullptr;
  std::int64_t number_ = -1;
  /// Of the last meeting.
  StepHeader own_;
  StepHeader sum_;
  std::uint64_t compared_settings_ = hash_settings({});
  std::int64_t compared_revision_ = 0;
  std::uint64_t compared_writes_ = 0;
  std::optional<Scope> streams_;
  /// Joined ranks have taken the others' options at that meeting.
  bool options_copied_ = false;
  bool optimizers_differ_ = false;
  /// The lowest rank that had not joined at the last step's meeting.
  int leader_ = 0;
  std::int64_t sums_before_ = channel_.forward_sums;
};

}  // namespace

std::unique_ptr<Replicas> Replicas::attach(const World& world, Workspace& work,
                                           const CallSite& site) {
  return std::make_unique<WorldReplicas>(world, work, site);
}

Config config_for(const World& world, PluginOptions options) {
  if (!options.log) options.log = [world](const std::string& line) { log(world, line); };
  return {.options = std::move(options), .rank = world.rank(), .ranks = world.size()};
}

}  // namespace lockstep::detail

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/ddp/detail/replica.h>
#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/text.h>

#include <bit>

#include "channel.h"
#include "guards.h"
#include "ledger.h"
#include "reducer.h"

namespace lockstep::detail {
namespace {

void check_ddp_options(const ddp::Options& options) {
  require(options.bucket_bytes >= 1, "bucket_bytes is ", options.bucket_bytes,
          "; it must be 1 or more");
  const auto wire = options.wire_dtype.value_or(c10::kFloat);
  require(wire == c10::kFloat || wire == c10::kBFloat16, "wire_dtype is ", wire,
          "; the choices are kFloat, kBFloat16, or unset for the gradients' own type");
  require(options.checksum_every >= 0 && options.report_unused_at >= 0,
          "checksum_every and report_unused_at must be 0 (off) or more");
}

template <typename Values>
std::uint64_t hash_all(const Values& values) {
  Hash hash;
  for (const auto& value : values) hash.add(value);
  return hash.value();
}

std::vector<at::Tensor> tensors_of(const std::vector<NamedTensor>& entries) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(entries.size());
  for (const auto& entry : entries) tensors.push_back(entry.tensor);
  return tensors;
}

}  // namespace

class Replica::Impl : public Participant {
 public:
  Impl(World world, ParameterSet& parameters, GradientStore& store, Setup setup,
       const CallSite& site)
      : world_(std::move(world)),
        channel_(WorldAccess::channel(world_)),
        parameters_(parameters),
        store_(store),
        setup_(std::move(setup)),
        reducer_(channel_, parameters, store, setup_.options),
        unused_(channel_, parameters, store, setup_.options.report_unused_at) {
    check_ddp_options(setup_.options);
    require(parameters.device() == world_.device(), "the model is on ", parameters.device(),
            " but this rank's device is ", world_.device(),
            "; call model->to(world.device()) before attaching");
    std::vector<std::string> lines = setup_.settings;
    for (auto& line : describe_setup(parameters, setup_.options)) lines.push_back(std::move(line));
    require_same(lines, {"attaching to a model", site}, "at start-up",
                 "build the same model, optimizer and options on every rank");
    copy_from_main();
    number_ = channel_.enroll(*this);
  }

  ~Impl() override { channel_.withdraw(number_); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  void initialize(const std::function<void()>& work, const CallSite& site) {
    agree(world_, name("initialize()"), site);
    {
      channel_.initializing = true;
      const Scope done([this] { channel_.initializing = false; });
      world_.on_main(work, site);
    }
    parameters_ = parameters_.rescanned();
    auto lines = describe_shapes("parameter", parameters_.parameters());
    for (auto& line : describe_shapes("buffer", parameters_.buffers()))
      lines.push_back(std::move(line));
    require_same(lines, {name("the end of initialize()"), site}, "after initialize()",
                 "register and size tensors on all ranks, and only fill them in there");
    copy_from_main();
    first_step_ = true;
  }

  void backward(BackwardPass pass, const CallSite& site) {
    channel_.check();
    pass.always_run = channel_.backward_communicates || !setup_.options.overlap;
    const bool sync = store_.sync_due(pass.options);
    if (sync && (!pass.always_run || channel_.size() == 1)) {
      open_round(site, pass.options.samples.value_or(0));
      if (channel_.size() > 1) {
        reducer_.run([&](BackwardListener& listener) { store_.backward(pass, &listener); });
        return;
      }
    }
    try {
      store_.refresh();
      if (!sync || channel_.size() > 1) store_.audit();
      store_.backward(pass, nullptr);
    } catch (...) {
      // The others learn of it in a round, which then throws here too.
      store_.clear();
      if (channel_.size() == 1) throw;
      open_round(site, 0);
      reducer_.run([](BackwardListener&) { throw; });
    }
    if (sync && channel_.size() > 1) serve_round(site);
  }

  void serve_round(const CallSite& site) override {
    open_round(site, 0);
    reducer_.run({});
  }

  void follow(CallKind kind, const CallSite& site) override {
    (kind == CallKind::step ? setup_.step : setup_.finalize)(site);
  }

  double finalize(const CallSite& site) {
    const Ledger sum = channel_.meet_with(call("finalize_gradients()", CallKind::finalize, site),
                                          [&] { return read_ledger(channel_, store_); });
    reconcile(channel_, parameters_, store_, sum);
    factor_ = settle(sum);
    return factor_;
  }

  double begin_step(const CallSite& site) {
    std::vector<std::int64_t> checksums;
    const Ledger sum = channel_.meet_with(call("step()", CallKind::step, site), [&] {
      Ledger ledger = read_ledger(channel_, store_);
      if (!channel_.joined()) ledger.options = Vote::of(options_hash());
      if (setup_.options.broadcast_buffers)
        ledger.buffers = Vote::of(hash_shapes(parameters_.buffers()));
      if (channel_.size() > 1 && (first_step_ || grown() || checksum_due())) {
        checksums = weight_checksums(parameters_);
        ledger.weights = Vote::of(hash_all(checksums));
      }
      return ledger;
    });
    reconcile(channel_, parameters_, store_, sum);
    if (!sum.options.unanimous()) fail_options(!channel_.joined());
    if (!sum.buffers.unanimous()) fail_buffers();
    if (!sum.weights.unanimous()) return realign(checksums);
    first_step_ = false;
    aligned_parameters_ = parameters_.size();

    const double factor = !store_.is_final() ? settle(sum) : factor_ != 0 ? 1 : 0;
    alike_ = sum.machine.unanimous();
    if (sum.joined > 0) {
      lead_joined_ranks();
    } else if (store_.is_final()) {
      align_gradients();
    }
    align_buffers(sum);
    try {
      unused_.observe();
    } catch (const TrainingError&) {
      store_.clear();
      throw;
    }
    return factor;
  }

  void align(const std::vector<at::Tensor>& results) {
    if (!alike_) broadcast_tensors(world_, results, 0);
  }

  void align_gradients() {
    if (!alike_) copy_final_gradients(0);
  }

  void end_step() {
    store_.clear();
    set_steps(steps_ + 1);
    store_.set_thorough(++own_steps_ < kThoroughSteps || checksum_due());
  }

  void compare(const std::string& what, const CallSite& site) {
    const auto checksums =
        channel_.size() > 1 ? weight_checksums(parameters_) : std::vector<std::int64_t>();
    const Vote vote =
        channel_.meet_with({name(what), site}, [&] { return Vote::of(hash_all(checksums)); });
    if (!vote.unanimous()) throw drifted(explain_weights(channel_, parameters_, checksums));
  }

  Reducer& reducer() { return reducer_; }
  const World& world() const { return world_; }
  std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps) { steps_ = steps; }

 private:
  std::string name(const std::string& what) const {
    return number_ == 0 ? what : c10::str(what, " of plugin number ", number_ + 1);
  }

  Call call(const char* what, CallKind kind, const CallSite& site) const {
    // A tag would keep ranks that serve or follow from matching.
    return {
        .what = name(what), .site = {"", site.file, site.line}, .kind = kind, .subject = number_};
  }

  bool checksum_due() const {
    const std::int64_t every = setup_.options.checksum_every;
    return every > 0 && (steps_ + 1) % every == 0;
  }

  std::uint64_t options_hash() const {
    Hash hash;
    for (const double value : read_options(parameters_.optimizers())) {
      hash.add(std::bit_cast<std::uint64_t>(value));
    }
    return hash.add(parameters_.grouping_hash()).value();
  }

  void require_same(const std::vector<std::string>& lines, const Call& at, const std::string& when,
                    const std::string& remedy) {
    const Vote vote = channel_.meet_with(at, [&] { return Vote::of(hash_all(lines)); });
    if (!vote.unanimous()) explain_lines(channel_, lines, true, when, remedy);
  }

  void copy_from_main() {
    aligned_parameters_ = parameters_.size();
    auto tensors = tensors_of(parameters_.parameters());
    for (const auto& buffer : parameters_.buffers()) tensors.push_back(buffer.tensor);
    broadcast_tensors(world_, tensors, 0);
  }

  void open_round(const CallSite& site, std::int64_t samples) {
    const Ledger sum = channel_.meet_with(call("backward()", CallKind::round, site), [&] {
      Ledger ledger = read_ledger(channel_, store_);
      ledger.opening_samples = std::max<std::int64_t>(samples, 0);
      return ledger;
    });
    reconcile(channel_, parameters_, store_, sum);
    if (sum.finalized > 0) {
      store_.clear();
      throw UsageError("backward was called after finalize_gradients(); call step() first");
    }
    // With nothing stored yet, this makes `.grad` the true mean when backward returns.
    if (sum.contributors == 0 && sum.opening_samples > 0) {
      store_.set_reference(static_cast<double>(sum.opening_samples) / channel_.size());
    }
  }

  double settle(const Ledger& sum) {
    if (sum.local > 0 && channel_.size() > 1) reducer_.run({});
    try {
      return store_.settle(sum.tally, sum.edited > 0);
    } catch (const UsageError&) {
      store_.clear();
      throw;
    }
  }

  [[noreturn]] void fail_options(bool vote) {
    store_.clear();
    explain_lines(channel_, describe_optimizers(parameters_), vote,
                  c10::str("at step ", steps_ + 1),
                  "change the optimizer's options and groups on all ranks alike, and step a "
                  "scheduler on all of them");
  }

  [[noreturn]] void fail_buffers() {
    store_.clear();
    explain_lines(channel_, describe_shapes("buffer", parameters_.buffers()), true,
                  c10::str("at step ", steps_ + 1),
                  "resize buffers on all ranks alike, or set broadcast_buffers = false");
  }

  bool grown() const { return parameters_.size() > aligned_parameters_; }

  DivergenceError drifted(const DivergenceError& difference) const {
    return {c10::str(difference.what(), " after step ", steps_,
                     "; something wrote to it, or to its final gradient, on some ranks only. Make "
                     "such changes on all ranks alike, or inside initialize()"),
            difference.ranks()};
  }

  /// A difference at the first step, or in new parameters, is taken for their initialisation.
  double realign(const std::vector<std::int64_t>& checksums) {
    const DivergenceError difference = explain_weights(channel_, parameters_, checksums);
    store_.clear();
    const bool first = std::exchange(first_step_, false);
    if (!first && !grown()) throw drifted(difference);
    copy_from_main();
    if (channel_.rank() == 0) {
      channel_.log(c10::str(difference.what(),
                            first ? " at the first step, as after data-dependent initialisation"
                                  : " after parameters were added",
                            "; all ranks take rank 0's values and this step is skipped. To avoid "
                            "that, run the first forward pass inside initialize()"));
    }
    return 0;
  }

  int lowest_rank(bool eligible) {
    return static_cast<int>(
        channel_.reduce_number(eligible ? channel_.rank() : channel_.size(), ReduceOp::min));
  }

  /// Joined ranks run none of the host's loop, so they miss its changes to options and gradients.
  void lead_joined_ranks() {
    const int leader = lowest_rank(!channel_.joined());
    auto values = read_options(parameters_.optimizers());
    const auto groups = static_cast<std::int64_t>(
        Hash().add(values.size()).add(parameters_.grouping_hash()).value());
    std::vector<std::int64_t> bounds{groups, ~groups};
    channel_.reduce_numbers(bounds, ReduceOp::max);
    if (bounds[0] != ~bounds[1]) fail_options(true);

    std::string bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
    bytes = channel_.broadcast_text(bytes, leader);
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(values.data()));
    write_options(parameters_.optimizers(), values);
    if (store_.is_final()) copy_final_gradients(leader);
  }

  void copy_final_gradients(int root) {
    const auto& managed = store_.managed();
    std::vector<std::int64_t> present(managed.size());
    for (std::size_t k = 0; k < managed.size() && channel_.rank() == root; ++k) {
      present[k] = store_.slot(managed[k]).present ? 1 : 0;
    }
    channel_.reduce_numbers(present, ReduceOp::sum);
    std::vector<at::Tensor> gradients;
    for (std::size_t k = 0; k < managed.size(); ++k) {
      store_.set_final_presence(managed[k], present[k] != 0);
      if (present[k] != 0) gradients.push_back(store_.gradient(managed[k]));
    }
    broadcast_tensors(world_, gradients, root);
  }

  void align_buffers(const Ledger& sum) {
    if (!setup_.options.broadcast_buffers || parameters_.buffers().empty()) return;
    const bool all_alike = sum.contributors == 0 || sum.contributors == channel_.size();
    const int root = all_alike ? 0 : lowest_rank(store_.tally().units > 0);
    broadcast_tensors(world_, tensors_of(parameters_.buffers()), root);
  }

  World world_;
  Channel& channel_;
  ParameterSet& parameters_;
  GradientStore& store_;
  Setup setup_;
  Reducer reducer_;
  UnusedReport unused_;
  std::int64_t number_ = -1;
  std::int64_t steps_ = 0;
  /// Steps in this process.
  std::int64_t own_steps_ = 0;
  bool first_step_ = true;
  /// How many of the parameters have been copied from rank 0, or compared.
  std::size_t aligned_parameters_ = 0;
  bool alike_ = true;
  double factor_ = 0;
};

Replica::Replica(World world, ParameterSet& parameters, GradientStore& store, Setup setup,
                 const CallSite& site)
    : impl_(std::make_unique<Impl>(std::move(world), parameters, store, std::move(setup), site)) {}

Replica::~Replica() = default;

void Replica::initialize(const std::function<void()>& work, const CallSite& site) {
  impl_->initialize(work, site);
}

void Replica::backward(BackwardPass pass, const CallSite& site) {
  impl_->backward(std::move(pass), site);
}

double Replica::finalize(const CallSite& site) {
  return impl_->finalize(site);
}

double Replica::begin_step(const CallSite& site) {
  return impl_->begin_step(site);
}

void Replica::align(const std::vector<at::Tensor>& results) {
  impl_->align(results);
}

void Replica::align_gradients() {
  impl_->align_gradients();
}

void Replica::end_step() {
  impl_->end_step();
}

void Replica::compare(const std::string& call, const CallSite& site) {
  impl_->compare(call, site);
}

void Replica::join(const CallSite& site) {
  impl_->world().join(site);
  compare("the end of join()", site);
}

at::Tensor Replica::schedules(const CallSite& site) {
  return at::stack(
      impl_->world().all_gather(at::tensor(impl_->reducer().schedule(), c10::kLong), site));
}

void Replica::set_schedules(const at::Tensor& all) {
  const World& world = impl_->world();
  if (all.scalar_type() != c10::kLong || all.dim() != 2 || all.size(0) != world.size()) return;
  // The order must be the same on all ranks, whatever the file says.
  const auto row = [&](int rank) {
    const at::Tensor values = all[rank].contiguous();
    return std::vector(values.const_data_ptr<std::int64_t>(),
                       values.const_data_ptr<std::int64_t>() + values.numel());
  };
  impl_->reducer().set_schedule(row(0), row(world.rank()));
}

std::int64_t Replica::steps() const {
  return impl_->steps();
}

void Replica::set_steps(std::int64_t steps) {
  impl_->set_steps(steps);
}

}  // namespace lockstep::detail

// The order of things in a backward and in a step. What each part does is in its own file.

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/ddp/detail/replica.h>
#include <lockstep/kernels/detail/text.h>

#include "alignment.h"
#include "drift_guard.h"
#include "guards.h"
#include "reducer.h"
#include "unused_report.h"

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

}  // namespace

struct Replica::Impl : Participant {
  Impl(World of_world, ParameterSet& set, GradientStore& gradients, Setup given)
      : world(std::move(of_world)),
        channel(WorldAccess::channel(world)),
        parameters(set),
        store(gradients),
        setup(std::move(given)),
        reducer(channel, parameters, store, setup.options),
        drift(world, parameters),
        unused(channel, parameters, store, setup.options.report_unused_at) {}

  void serve_round(const CallSite& site) override {
    open_round(site, 0);
    reducer.run({});
  }

  void follow(CallKind kind, const CallSite& site) override {
    (kind == CallKind::step ? setup.step : setup.finalize)(site);
  }

  std::string name(const std::string& what) const {
    return number == 0 ? what : c10::str(what, " of plugin number ", number + 1);
  }

  Call call(const char* what, CallKind kind, const CallSite& site) const {
    // A tag would keep ranks that serve or follow from matching.
    return {
        .what = name(what), .site = {"", site.file, site.line}, .kind = kind, .subject = number};
  }

  bool checksum_due() const {
    const std::int64_t every = setup.options.checksum_every;
    return every > 0 && (steps + 1) % every == 0;
  }

  void open_round(const CallSite& site, std::int64_t samples);
  Ledger meet_for_step(const CallSite& site);
  double settle(const Ledger& sum);
  [[noreturn]] void fail_options(bool vote);

  World world;
  Channel& channel;
  ParameterSet& parameters;
  GradientStore& store;
  Setup setup;
  Reducer reducer;
  DriftGuard drift;
  UnusedReport unused;
  std::int64_t number = -1;
  std::int64_t steps = 0;
  /// Steps in this process.
  std::int64_t own_steps = 0;
  /// Whether LibTorch's operators round alike on all ranks.
  bool alike = true;
  /// What finalize() returned.
  double final_factor = 0;
};

void Replica::Impl::open_round(const CallSite& site, std::int64_t samples) {
  const Ledger sum = channel.meet_with(call("backward()", CallKind::round, site), [&] {
    Ledger ledger = read_ledger(channel, store);
    ledger.opening_samples = std::max<std::int64_t>(samples, 0);
    return ledger;
  });
  reconcile(channel, parameters, store, sum);
  if (sum.finalized > 0) {
    store.clear();
    throw UsageError("backward was called after finalize_gradients(); call step() first");
  }
  // With nothing stored yet, this makes `.grad` the true mean when backward returns.
  if (sum.contributors == 0 && sum.opening_samples > 0) {
    store.set_reference(static_cast<double>(sum.opening_samples) / channel.size());
  }
}

Ledger Replica::Impl::meet_for_step(const CallSite& site) {
  const Ledger sum = channel.meet_with(call("step()", CallKind::step, site), [&] {
    Ledger ledger = read_ledger(channel, store);
    if (!channel.joined()) ledger.options = Vote::of(hash_optimizers(parameters));
    if (setup.options.broadcast_buffers) {
      ledger.buffers = Vote::of(hash_shapes(parameters.buffers()));
    }
    ledger.weights = drift.vote(checksum_due());
    return ledger;
  });
  reconcile(channel, parameters, store, sum);
  if (!sum.options.unanimous()) fail_options(!channel.joined());
  if (!sum.buffers.unanimous()) {
    store.clear();
    explain_lines(channel, describe_shapes("buffer", parameters.buffers()), true,
                  c10::str("at step ", steps + 1),
                  "resize buffers on all ranks alike, or set broadcast_buffers = false");
  }
  return sum;
}

double Replica::Impl::settle(const Ledger& sum) {
  if (sum.local > 0 && channel.size() > 1) reducer.run({});
  try {
    return store.settle(sum.tally, sum.edited > 0);
  } catch (const UsageError&) {
    store.clear();
    throw;
  }
}

void Replica::Impl::fail_options(bool vote) {
  store.clear();
  explain_lines(channel, describe_optimizers(parameters), vote, c10::str("at step ", steps + 1),
                "change the optimizer's options and groups on all ranks alike, and step a "
                "scheduler on all of them");
}

Replica::Replica(World world, ParameterSet& parameters, GradientStore& store, Setup setup,
                 const CallSite& site)
    : impl_(std::make_unique<Impl>(std::move(world), parameters, store, std::move(setup))) {
  Impl& self = *impl_;
  check_ddp_options(self.setup.options);
  require(parameters.device() == self.world.device(), "the model is on ", parameters.device(),
          " but this rank's device is ", self.world.device(),
          "; call model->to(world.device()) before attaching");
  std::vector<std::string> lines = self.setup.settings;
  for (auto& line : describe_setup(parameters, self.setup.options)) {
    lines.push_back(std::move(line));
  }
  require_same(self.channel, lines, {"attaching to a model", site}, "at start-up",
               "build the same model, optimizer and options on every rank");
  self.drift.start();
  self.number = self.channel.enroll(self);
}

Replica::~Replica() {
  impl_->channel.withdraw(impl_->number);
}

void Replica::initialize(const std::function<void()>& work, const CallSite& site) {
  Impl& self = *impl_;
  agree(self.world, self.name("initialize()"), site);
  {
    self.channel.initializing = true;
    const Scope done([&] { self.channel.initializing = false; });
    self.world.on_main(work, site);
  }
  self.parameters = self.parameters.rescanned();
  auto lines = describe_shapes("parameter", self.parameters.parameters());
  for (auto& line : describe_shapes("buffer", self.parameters.buffers())) {
    lines.push_back(std::move(line));
  }
  require_same(self.channel, lines, {self.name("the end of initialize()"), site},
               "after initialize()",
               "register and size tensors on all ranks, and only fill them in there");
  self.drift.start();
}

void Replica::backward(BackwardPass pass, const CallSite& site) {
  Impl& self = *impl_;
  GradientStore& store = self.store;
  const bool alone = self.channel.size() == 1;
  self.channel.check();
  pass.always_run = self.channel.backward_communicates || !self.setup.options.overlap;
  const bool sync = store.sync_due(pass.options);
  if (sync && (!pass.always_run || alone)) {
    self.open_round(site, pass.options.samples.value_or(0));
    if (!alone) {
      self.reducer.run([&](BackwardListener& listener) { store.backward(pass, &listener); });
      return;
    }
  }
  try {
    store.refresh();
    if (!sync || !alone) store.audit();
    store.backward(pass, nullptr);
  } catch (...) {
    // The others learn of it in a round, which then throws here too.
    store.clear();
    if (alone) throw;
    self.open_round(site, 0);
    self.reducer.run([](BackwardListener&) { throw; });
  }
  if (sync && !alone) self.serve_round(site);
}

double Replica::finalize(const CallSite& site) {
  Impl& self = *impl_;
  const Ledger sum =
      self.channel.meet_with(self.call("finalize_gradients()", CallKind::finalize, site),
                             [&] { return read_ledger(self.channel, self.store); });
  reconcile(self.channel, self.parameters, self.store, sum);
  self.final_factor = self.settle(sum);
  return self.final_factor;
}

double Replica::begin_step(const CallSite& site) {
  Impl& self = *impl_;
  GradientStore& store = self.store;
  const Ledger sum = self.meet_for_step(site);
  if (!sum.weights.unanimous()) {
    store.clear();
    self.drift.realign(self.steps);
    return 0;
  }
  self.drift.accept();

  const double factor = !store.is_final() ? self.settle(sum) : self.final_factor != 0 ? 1 : 0;
  self.alike = sum.machine.unanimous();
  if (sum.joined > 0) {
    const int leader = self.channel.lowest_rank(!self.channel.joined());
    if (!copy_options(self.channel, self.parameters, leader)) self.fail_options(true);
    if (store.is_final()) copy_final_gradients(self.world, store, leader);
  } else if (store.is_final()) {
    align_gradients();
  }
  if (self.setup.options.broadcast_buffers) copy_buffers(self.world, self.parameters, store, sum);
  try {
    self.unused.observe();
  } catch (const TrainingError&) {
    store.clear();
    throw;
  }
  return factor;
}

void Replica::align(const std::vector<at::Tensor>& results) {
  if (!impl_->alike) broadcast_tensors(impl_->world, results, 0);
}

void Replica::align_gradients() {
  if (!impl_->alike) copy_final_gradients(impl_->world, impl_->store, 0);
}

void Replica::end_step() {
  Impl& self = *impl_;
  self.store.clear();
  ++self.steps;
  self.store.set_thorough(++self.own_steps < kThoroughSteps || self.checksum_due());
}

void Replica::compare(const std::string& call, const CallSite& site) {
  impl_->drift.compare({impl_->name(call), site}, impl_->steps);
}

void Replica::join(const CallSite& site) {
  impl_->world.join(site);
  compare("the end of join()", site);
}

at::Tensor Replica::schedules(const CallSite& site) {
  return at::stack(
      impl_->world.all_gather(at::tensor(impl_->reducer.schedule(), c10::kLong), site));
}

void Replica::set_schedules(const at::Tensor& all) {
  const World& world = impl_->world;
  if (all.scalar_type() != c10::kLong || all.dim() != 2 || all.size(0) != world.size()) return;
  // The order must be the same on all ranks, whatever the file says.
  const auto row = [&](int rank) {
    const at::Tensor values = all[rank].contiguous();
    return std::vector(values.const_data_ptr<std::int64_t>(),
                       values.const_data_ptr<std::int64_t>() + values.numel());
  };
  impl_->reducer.set_schedule(row(0), row(world.rank()));
}

std::int64_t Replica::steps() const {
  return impl_->steps;
}

void Replica::set_steps(std::int64_t steps) {
  impl_->steps = steps;
}

}  // namespace lockstep::detail

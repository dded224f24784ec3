// A channel's life and its transfers. The protocol is in headers.cpp.

#include "protocol/channel.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <lockstep/core/detail/text.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "net/abandon.h"
#include "net/introduction.h"
#include "net/ranks.h"

namespace lockstep::detail {
namespace {

void check_world_options(const WorldOptions& options) {
  require(options.size >= 1, "the world's size is ", options.size, "; it must be 1 or more");
  require(options.rank >= 0 && options.rank < options.size, "rank ", options.rank,
          " is out of range; a world of ", options.size, " has ranks 0 to ", options.size - 1);
  require(options.local_rank >= 0, "local_rank is ", options.local_rank, "; it must be 0 or more");
  require(options.size == 1 || (options.port > 0 && options.port < 65536), "the port is ",
          options.port, "; it must be from 1 to 65535");
  require(!options.device || options.device->is_cpu() || options.device->is_cuda(),
          "the world's device must be cpu or cuda");
  const Limits& limits = options.limits;
  for (const Seconds limit : {limits.rendezvous, limits.heartbeat, limits.stall, limits.report}) {
    require(limit.count() > 0, "a limit is ", limit.count(), " s; all must be positive");
  }
  require(limits.rendezvous.count() < 1e9, "the rendezvous limit must be below 1e9 s");
}

/// It never throws, since ranks log alone in the middle of collective calls.
std::function<void(const std::string&)> make_log(const WorldOptions& options) {
  // lockstep-run puts the rank before each line by itself.
  const std::string prefix = options.size > 1 && std::getenv("LOCKSTEP_NOTICE_FD") == nullptr
                                 ? c10::str("lockstep (rank ", options.rank, "): ")
                                 : "lockstep: ";
  return [prefix, host = options.log](std::string line) {
    try {
      if (host) return host(line);
    } catch (...) {
      line += " (the log function threw: " + message_of(std::current_exception()) + ")";
    }
    std::fputs((prefix + line + "\n").c_str(), stderr);
  };
}

at::Tensor bytes_from(const std::string& text, std::int64_t size) {
  at::Tensor bytes = at::empty({size}, c10::kByte).zero_();
  std::copy_n(text.data(), std::min<std::int64_t>(size, std::ssize(text)),
              static_cast<char*>(bytes.data_ptr()));
  return bytes;
}

}  // namespace

std::string name_site(const CallSite& site) {
  const std::string_view path = site.file;
  return c10::str(path.substr(path.find_last_of('/') + 1), ':', site.line);
}

Channel::Channel(WorldOptions options) : options_(std::move(options)) {
  check_world_options(options_);
  options_.log = make_log(options_);
  Invitation invitation = options_.broadcast && size() > 1 ? introduce(options_) : Invitation();
  options_.broadcast = nullptr;
  options_.device = choose_device(options_);
  if (size() == 1) return;
  try {
    connect(std::move(invitation));
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    const std::string cause = message_of(std::current_exception());
    const std::string message = c10::str(
        "rank ", rank(), " could not connect to the others (", cause,
        "); check that the ranks can reach each other, and name the network interface in "
        "LOCKSTEP_INTERFACE if the machine has several",
        device().is_cuda()
            ? ". Each rank also needs a GPU of its own, and must see the others on its machine: "
              "under srun, ask for --gpus-per-node, since --gpus-per-task hides them"
            : "");
    if (monitor_) {
      monitor_->await_fault(Seconds(0.5));
      monitor_->check();
      monitor_->report({Fault::kLost, {rank()}, message});
    }
    throw RendezvousError(message, {rank()});
  }
}

void Channel::connect(Invitation invitation) {
  using namespace std::chrono_literals;
  if (options_.launcher_store_key) invitation.directory = launcher_directory(options_);
  Meeting meeting = meet_ranks(options_, std::move(invitation));
  const auto current = [this] {
    const std::lock_guard lock(backends_mutex_);
    return backends_;
  };
  if (device().is_cuda()) abort_check.allocate_flag();
  Monitor::Transports transports;
  transports.abort = [this, current] {
    abort_check.raise_flag();
    if (const Backends backends = current(); backends.data) {
      backends.control->abort();
      backends.data->abort();
    }
  };
  transports.failure = [current] {
    const Backends backends = current();
    return backends.data ? backends.data->failure() : std::nullopt;
  };
  transports.unanswered = [current] {
    std::vector<int> ranks;
    const Backends backends = current();
    for (const auto& lane : backends.lanes) {
      std::ranges::copy(lane->unanswered(), std::back_inserter(ranks));
    }
    return ranks;
  };
  transports.watch_door = std::exchange(meeting.watch_door, nullptr);
  monitor_ = std::make_unique<Monitor>(options_, std::move(meeting.links), std::move(transports));

  // NCCL cannot be aborted while it connects. Its own errors say more, so they get a moment.
  auto deadline = Clock::now() + options_.limits.rendezvous + 2s;
  Backends backends = run_or_abandon(
      [options = options_, place = meeting.place, board = monitor_->board()] {
        choose_device(options);  // each thread has its own current GPU
        return connect_backends(options, place, board);
      },
      [&] {
        if (failed()) deadline = std::min<decltype(deadline)>(deadline, Clock::now() + 1s);
        return Clock::now() > deadline;
      },
      "the back end did not start within the rendezvous limit");
  const std::lock_guard lock(backends_mutex_);
  backends_ = std::move(backends);
}

Channel::~Channel() {
  if (!monitor_) return;
  // The monitor has logged any fault that leaving meets.
  ignoring_errors([this] {
    if (std::uncaught_exceptions() <= exceptions_) return leave();
    const int culprit = rescues.blame_for_leaving();
    monitor_->report({Fault::kLost,
                      {culprit},
                      c10::str("rank ", culprit,
                               " left the world because of an exception; its own "
                               "output shows the cause"),
                      true});
  });
}

void Channel::check() {
  if (!failed()) return;
  rescues.run();
  monitor_->check();
}

void Channel::await_abort_check() {
  if (abort_check.latest()()) guard([] { throw std::runtime_error("a rank has aborted it"); });
}

void Channel::break_off() {
  monitor_->report(left_halfway(rank(), message_of(std::current_exception())));
  throw;
}

void Channel::wrap_data(const TransportWrapper& wrap) {
  if (!monitor_) return;
  auto wrapped = wrap(backends_.data);
  const std::lock_guard lock(backends_mutex_);
  backends_.data = std::move(wrapped);
}

Scope Channel::long_section(const std::string& name) {
  const auto set = [weak = weak_from_this()](std::string section) {
    if (const auto self = weak.lock(); self && self->monitor_) {
      self->monitor_->update([&](Activity& activity) { activity.section.swap(section); });
    }
    return section;
  };
  return Scope([set, outer = set(name.empty() ? "unnamed" : name)] { set(outer); });
}

Transport& Channel::transport_for(const at::Tensor& tensor) {
  abort_check.note_transfer(tensor);
  return tensor.device() == device() ? *backends_.data : *backends_.control;
}

/// A back end only sees a closed connection. The monitor usually knows why.
void Channel::guard(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    monitor_->await_fault(Seconds(3));
    monitor_->report(
        {Fault::kLost,
         {},
         c10::str("a transfer failed on rank ", rank(), " (", message_of(std::current_exception()),
                  "); check the network between the ranks")});
    check();
  }
}

void Channel::run(const std::function<std::unique_ptr<Transfer>()>& start, bool patient) {
  monitor_->update([&](Activity& activity) {
    activity.begun = activity.wait = ++waits_;
    activity.patient = patient;
    activity.caught = caught();
  });
  const Scope done([this, began = Clock::now()] {
    waited_ += Clock::now() - began;
    monitor_->update([](Activity& activity) { activity.wait = 0; });
  });
  // A rank whose GPU has failed may have left a call halfway, and must not start another message.
  monitor_->look_at_transports();
  check();
  guard([&] { start()->wait(); });
}

std::unique_ptr<Transfer> Channel::start_all_reduce(const at::Tensor& tensor, ReduceOp op) {
  check();
  std::unique_ptr<Transfer> transfer;
  guard([&] { transfer = transport_for(tensor).all_reduce(tensor, op); });
  return transfer;
}

std::unique_ptr<Transfer> Channel::start_all_to_all(const at::Tensor& output,
                                                    const at::Tensor& input,
                                                    const std::vector<std::int64_t>& sizes) {
  check();
  std::unique_ptr<Transfer> transfer;
  guard([&] { transfer = transport_for(input).all_to_all(output, input, sizes); });
  return transfer;
}

void Channel::wait(std::unique_ptr<Transfer> transfer) {
  run([&] { return std::move(transfer); });
}

void Channel::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  if (size() == 1 || tensor.numel() == 0) return;
  run([&] { return transport_for(tensor).all_reduce(tensor, op); });
}

void Channel::broadcast(const at::Tensor& tensor, int root) {
  if (size() == 1 || tensor.numel() == 0) return;
  run([&] { return transport_for(tensor).broadcast(tensor, root); });
}

void Channel::all_gather(const at::Tensor& output, const at::Tensor& input) {
  if (size() == 1) {
    output.copy_(input);
  } else if (input.numel() > 0) {
    run([&] { return transport_for(input).all_gather(output, input); });
  }
}

void Channel::reduce_numbers(std::vector<std::int64_t>& numbers, ReduceOp op) {
  if (size() == 1 || numbers.empty()) return;
  // A copy, since an aborted transfer may outlive this call.
  const at::Tensor view = at::from_blob(numbers.data(), {std::ssize(numbers)}, c10::kLong);
  const at::Tensor tensor = view.clone();
  run([&] { return backends_.control->all_reduce(tensor, op); });
  view.copy_(tensor);
}

std::int64_t Channel::reduce_number(std::int64_t number, ReduceOp op) {
  std::vector<std::int64_t> numbers{number};
  reduce_numbers(numbers, op);
  return numbers[0];
}

int Channel::lowest_rank(bool eligible) {
  return static_cast<int>(reduce_number(eligible ? rank() : size(), ReduceOp::min));
}

bool Channel::all_equal(std::uint64_t value) {
  // The maximum of ~x gives the minimum of x.
  std::vector bounds{static_cast<std::int64_t>(value), static_cast<std::int64_t>(~value)};
  reduce_numbers(bounds, ReduceOp::max);
  return bounds[0] == ~bounds[1];
}

std::string Channel::broadcast_text(const std::string& text, int root) {
  if (size() == 1) return text;
  const std::int64_t length = reduce_number(rank() == root ? std::ssize(text) : 0, ReduceOp::sum);
  if (length == 0) return {};
  const at::Tensor bytes = bytes_from(text, length);
  run([&] { return backends_.control->broadcast(bytes, root); });
  return {static_cast<const char*>(bytes.const_data_ptr()), static_cast<std::size_t>(length)};
}

std::vector<std::string> Channel::gather_texts(const std::string& text) {
  if (size() == 1) return {text};
  std::vector<std::int64_t> lengths(size());
  lengths[rank()] = std::ssize(text);
  reduce_numbers(lengths, ReduceOp::sum);
  const std::int64_t longest = *std::max_element(lengths.begin(), lengths.end()) + 1;
  const at::Tensor all = at::empty({longest * size()}, c10::kByte);
  const at::Tensor own = bytes_from(text, longest);
  run([&] { return backends_.control->all_gather(all, own); });
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int r = 0; r < size(); ++r) {
    texts.emplace_back(static_cast<const char*>(all.const_data_ptr()) + r * longest, lengths[r]);
  }
  return texts;
}

std::optional<PeerError> Channel::blame(const std::exception_ptr& failure, const std::string& what,
                                        const std::string& consequence) {
  const auto causes = gather_texts(failure ? ": " + message_of(failure) : "");
  std::vector<int> ranks;
  for (int r = 0; r < size(); ++r) {
    if (!causes[r].empty()) ranks.push_back(r);
  }
  if (ranks.empty()) return std::nullopt;
  rescues.note_failure(ranks[0]);
  return PeerError(what + " on " + name_ranks(ranks) + ", so " + consequence + causes[ranks[0]],
                   ranks);
}

}  // namespace lockstep::detail

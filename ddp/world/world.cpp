#include <ATen/ATen.h>
#include <lockstep/core/detail/severed.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/world.h>

#include <algorithm>
#include <limits>

#include "differentiable/sum_over_ranks.h"
#include "net/ranks.h"
#include "protocol/channel.h"
#include "signals.h"

namespace lockstep {
namespace {

using detail::require;

std::string name_tensor(const at::Tensor& tensor, c10::IntArrayRef shape) {
  return c10::str(tensor.scalar_type(), ' ', shape, " on ", tensor.device().type());
}

const char* name_op(ReduceOp op) {
  constexpr std::array kNames{"sum", "mean", "min", "max", "product"};
  return kNames.at(static_cast<std::size_t>(op));
}

void check_operand(const World& world, const at::Tensor& tensor, const char* call) {
  require(tensor.defined() && tensor.layout() == c10::kStrided, call,
          " was given an undefined or sparse tensor; pass a dense one");
  require(tensor.is_cpu() || tensor.device() == world.device(), call, " was given a tensor on ",
          tensor.device(), "; it must be on the CPU or on ", world.device());
}

void check_root(const World& world, int root) {
  require(root >= 0 && root < world.size(), "broadcast was given root ", root,
          "; the ranks are 0 to ", world.size() - 1);
}

bool records_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

std::string no_gradient(const char* call, const CallSite& site) {
  return c10::str("a backward reached the result of ", call, " at ", detail::name_site(site),
                  ", which carries no gradient between ranks; build the loss on "
                  "all_gather_with_grad(), or pass detach() if none is wanted");
}

/// Its graph still leads to this rank's values, as if nothing had changed them.
void sever_overwritten(const World& world, const at::Tensor& tensor, const char* call,
                       const CallSite& site) {
  const at::Tensor whole = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  if (world.size() > 1 && records_gradient(tensor) && !whole.is_leaf())
    detail::sever(whole, no_gradient(call, site), /*may_be_loss=*/true);
}

/// A type that both back ends can reduce, and in which a half sum does not overflow on the way.
c10::ScalarType reduction_type(c10::ScalarType dtype) {
  if (detail::is_half(dtype)) return c10::kFloat;
  return c10::isIntegralType(dtype, true) ? c10::kLong : dtype;
}

}  // namespace

World::World(const WorldOptions& options) : channel_(std::make_shared<detail::Channel>(options)) {}

World World::from_env() {
  return World(WorldOptions::from_env());
}

int World::rank() const {
  return channel_->rank();
}

int World::size() const {
  return channel_->size();
}

int World::local_rank() const {
  return channel_->options().local_rank;
}

bool World::is_main() const {
  return rank() == 0;
}

c10::Device World::device() const {
  return channel_->device();
}

void World::all_reduce(const at::Tensor& tensor, ReduceOp op, const CallSite& site) const {
  check_operand(*this, tensor, "all_reduce");
  require(!tensor.is_complex(), "all_reduce was given a complex tensor; pass view_as_real() of it");
  require(op != ReduceOp::mean || tensor.is_floating_point(), "all_reduce cannot take the mean of ",
          tensor.scalar_type(), " values in place; pass a floating-point tensor");
  channel_->meet({.what = c10::str("all_reduce(", name_op(op), " of ",
                                   name_tensor(tensor, tensor.sizes()), ")"),
                  .site = site,
                  .by_site = true});
  const at::Tensor target = tensor.detach();
  const at::Tensor work =
      detail::as_host_sees(target).to(reduction_type(tensor.scalar_type())).contiguous();
  // The back ends' min and max may lose a NaN.
  at::Tensor nans;
  if ((op == ReduceOp::min || op == ReduceOp::max) && work.is_floating_point()) {
    nans = work.isnan().to(c10::kInt);
    channel_->all_reduce(nans, ReduceOp::max);
  }
  channel_->all_reduce(work, op == ReduceOp::mean ? ReduceOp::sum : op);
  if (nans.defined()) work.masked_fill_(nans != 0, std::numeric_limits<double>::quiet_NaN());
  if (op == ReduceOp::mean) work.div_(size());
  target.copy_(work);
  channel_->abort_check.queue();
  // The mean of the ranks' gradients is that of their mean loss.
  if (op != ReduceOp::mean || tensor.numel() != 1)
    sever_overwritten(*this, tensor, "all_reduce()", site);
}

void World::broadcast(const at::Tensor& tensor, int root, const CallSite& site) const {
  check_operand(*this, tensor, "broadcast");
  check_root(*this, root);
  channel_->meet(
      {c10::str("broadcast(", name_tensor(tensor, tensor.sizes()), " from rank ", root, ")"),
       site});
  const at::Tensor work = detail::as_host_sees(tensor).detach().contiguous();
  channel_->broadcast(detail::bytes_of(work), root);
  if (rank() != root) tensor.detach().copy_(work);
  channel_->abort_check.queue();
  sever_overwritten(*this, tensor, "broadcast()", site);
}

std::string World::broadcast(const std::string& text, int root, const CallSite& site) const {
  check_root(*this, root);
  channel_->meet({c10::str("broadcast(text from rank ", root, ")"), site});
  return channel_->broadcast_text(text, root);
}

std::vector<at::Tensor> World::all_gather(const at::Tensor& tensor, const CallSite& site) const {
  check_operand(*this, tensor, "all_gather");
  const bool scalar = tensor.dim() == 0;
  channel_->meet({c10::str("all_gather(", scalar ? "" : "rows of ",
                           name_tensor(tensor, tensor.sizes().slice(scalar ? 0 : 1)), ")"),
                  site});
  const at::Tensor own = at::atleast_1d(detail::as_host_sees(tensor).detach());
  std::vector<std::int64_t> rows(size());
  rows[rank()] = own.size(0);
  channel_->reduce_numbers(rows, ReduceOp::sum);

  std::vector<std::int64_t> shape = own.sizes().vec();
  shape[0] = *std::max_element(rows.begin(), rows.end());
  const at::Tensor padded = own.new_zeros(shape);
  padded.narrow(0, 0, own.size(0)).copy_(own);
  shape.insert(shape.begin(), size());
  const at::Tensor all = own.new_empty(shape);
  channel_->all_gather(detail::bytes_of(all), detail::bytes_of(padded));
  channel_->abort_check.queue();

  std::vector<at::Tensor> tensors;
  tensors.reserve(size());
  for (int r = 0; r < size(); ++r) {
    at::Tensor& part = tensors.emplace_back(scalar ? all[r][0] : all[r].narrow(0, 0, rows[r]));
    if (!records_gradient(tensor)) continue;
    part = part.detach().requires_grad_().clone();
    detail::sever(part, no_gradient("all_gather()", site));
  }
  return tensors;
}

at::Tensor World::all_gather_with_grad(const at::Tensor& tensor, const CallSite& site) const {
  check_operand(*this, tensor, "all_gather_with_grad");
  const at::Tensor own = at::atleast_1d(tensor);
  if (channel_->initializing) return own.clone();
  const auto recording = channel_->meet({"all_gather_with_grad()", site}, [&] {
    return detail::Channel::Counts{records_gradient(own) ? 1 : 0};
  });
  std::vector<at::Tensor> parts = all_gather(own.detach(), site);
  if (recording[0] == 0) return at::cat(parts);
  // A rank with no gradient of its own, as with an empty batch, still has some for the others.
  parts[rank()] = own.requires_grad() ? own : own.detach().requires_grad_();
  return detail::sum_gradient_over_ranks(
      *this, at::cat(parts),
      c10::str("all_gather_with_grad() number ", ++channel_->gathers_with_grad));
}

std::vector<std::string> World::all_gather(const std::string& text, const CallSite& site) const {
  channel_->meet({"all_gather(text)", site});
  return channel_->gather_texts(text);
}

void World::barrier(const CallSite& site) const {
  channel_->meet({"barrier()", site});
}

double World::mean(double value, std::int64_t count, const CallSite& site) const {
  return mean(at::scalar_tensor(value, c10::kDouble), count, site).item<double>();
}

at::Tensor World::mean(const at::Tensor& values, std::int64_t count, const CallSite& site) const {
  check_operand(*this, values, "mean");
  require(count >= 0, "mean was given a count of ", count, "; it must be 0 or more");
  const std::int64_t length = values.numel();
  const at::Tensor sums = at::zeros({length + 1}, c10::kDouble);
  if (count > 0) {
    sums.fill_(1).narrow(0, 0, length).copy_(values.detach().reshape(-1));
    sums.mul_(count);
  }
  channel_->sum_for_mean({.what = c10::str("mean(", values.sizes(), ")"),
                          .site = site,
                          .kind = detail::CallKind::mean,
                          .subject = length + 1,
                          .by_site = true},
                         sums);
  return (sums.narrow(0, 0, length) / sums[length]).view(values.sizes());
}

void World::on_main(const std::function<void()>& work, const CallSite& site) const {
  channel_->check();
  std::exception_ptr failure;
  if (is_main()) {
    const Scope section = long_section("on_main() at " + detail::name_site(site));
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
  }
  const auto counts =
      channel_->meet({"on_main()", site}, [&] { return detail::Channel::Counts{failure ? 1 : 0}; });
  if (counts[0] == 0) return;
  const std::string cause = channel_->broadcast_text(failure ? detail::message_of(failure) : "", 0);
  channel_->rescues.note_failure(0);
  if (failure) std::rethrow_exception(failure);
  throw PeerError("on_main() threw on rank 0: " + cause, {0});
}

Scope World::long_section(const std::string& name) const {
  return channel_->long_section(name);
}

void World::join(const CallSite& site) const {
  channel_->join(site);
}

Seconds World::waited() const {
  return channel_->waited();
}

void World::request_stop() const {
  channel_->stop_wanted = true;
}

void World::stop_on_signals() const {
  channel_->signalled = &detail::catch_stop_signals();
}

bool World::stop_requested() const {
  return channel_->stop_agreed;
}

void detail::wrap_transport(const World& world, const TransportWrapper& wrap) {
  WorldAccess::channel(world).wrap_data(wrap);
}

}  // namespace lockstep

#include "loading/shared_files.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>
#include <lockstep/core/detail/message.h>
#include <lockstep/ddp/detail/exchange.h>

#include <algorithm>
#include <thread>

namespace lockstep::detail {
namespace {

constexpr const char* kReading = "reading a checkpoint";

/// A read may fail, or go wrong, for a moment. So only the last of a few tries counts.
void patiently(const std::function<void()>& action) {
  using namespace std::chrono_literals;
  for (const auto pause : {250ms, 1500ms}) {
    try {
      return action();
    } catch (const DamageError&) {
      std::this_thread::sleep_for(50ms);
      break;
    } catch (const CheckpointError&) {
      std::this_thread::sleep_for(pause);
    }
  }
  action();
}

}  // namespace

Problem SharedFiles::reading(const std::string& what, const std::function<void()>& action) {
  const auto all = [&] {
    together(run_.world, action, !direct_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  };
  return run_.attempt(what, true, all, site_);
}

Problem SharedFiles::finding_damage(const std::function<void()>& action) {
  Problem damage;
  throw_if(reading(kReading, [&] {
    try {
      action();
    } catch (const DamageError& error) {
      damage = error.what();
    }
  }));
  return first_problem(run_.world, kReading, damage, site_);
}

Problem SharedFiles::open(const std::function<void(SavedFiles&)>& open) {
  const World& world = run_.world;
  std::string identity;
  const auto open_here = [&] {
    files_ = std::make_unique<SavedFiles>();
    open(*files_);
    identity = files_->identity();
  };
  if (Problem damage = finding_damage(
          [&] { world.is_main() ? patiently(open_here) : ignoring_errors(open_here); }))
    return damage;
  // Each host may have a copy of its own, of which one is damaged.
  const auto identities = world.all_gather(identity, site_);
  direct_ = std::ranges::count(identities, identity) == world.size();
  if (direct_ || world.is_main()) state = files_->state;
  if (!direct_) share_placeholders();
  return finding_damage([&] {
    if (direct_ || world.is_main())
      patiently([&] { files_->check_wholes(world.rank(), direct_ ? world.size() : 1); });
  });
}

Problem SharedFiles::check_parts() {
  const World& world = run_.world;
  return finding_damage([&] {
    if (direct_ || world.is_main())
      patiently([&] { files_->check_parts(world.rank(), direct_ ? world.size() : 1); });
  });
}

void SharedFiles::share_placeholders() {
  using Numbers = std::vector<std::int64_t>;
  using Shapes = std::map<std::string, std::tuple<c10::ScalarType, Numbers, Numbers>>;
  Shapes shapes;
  for (const auto& [name, tensor] : state.tensors)
    shapes[name] = {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()};
  const std::string list =
      run_.world.broadcast(to_message(std::pair(state.values, shapes)), 0, site_);
  if (run_.world.is_main()) return;
  std::tie(state.values, shapes) = from_message<std::pair<decltype(state.values), Shapes>>(list);
  for (const auto& [name, shape] : shapes) {
    const auto& [dtype, sizes, strides] = shape;
    state.tensors[name] = at::Tensor(at::detail::empty_strided_meta(sizes, strides, dtype));
  }
}

at::Tensor SharedFiles::read(const at::Tensor& stored, std::int64_t first, std::int64_t count,
                             bool wanted) {
  if (!stored.is_meta()) return Source::read(stored, first, count, wanted);
  if (direct_) return files_->read(stored, first, count, wanted);
  at::Tensor run;
  try {
    if (run_.world.is_main() && !failure_) run = files_->read(stored, first, count, true);
  } catch (const CheckpointError&) {
    failure_ = std::current_exception();
  }
  if (!run.defined()) run = at::zeros({count}, stored.scalar_type());
  broadcast_tensors(run_.world, {run.view(c10::kByte)}, 0);
  return run;
}

}  // namespace lockstep::detail

// What only shows where the device is not the CPU. Meta tensors stand in for a GPU's.

#include "capture/trace.h"

#include "support/ranks.h"

namespace lockstep::test {
namespace {

detail::Trace trace_of(const std::function<void()>& body) {
  detail::Trace trace(c10::kMeta);
  const Scope watch = detail::watch_operators([&](const auto& operation) { trace.add(operation); });
  body();
  return trace;
}

TEST(Trace, TakesAScalarOnTheHostByItsValue) {
  const auto x = at::empty({3}, c10::kMeta);
  const auto beta = at::scalar_tensor(0.5);
  const auto body = [&] { x.mul(beta); };
  const auto first = trace_of(body);
  EXPECT_EQ(first.obstacle(), "");
  EXPECT_EQ(trace_of(body).change_since(first), "");
  beta.fill_(0.25);
  EXPECT_THAT(trace_of(body).change_since(first), mentions("aten::mul", "was 0.5 and is now 0.25"));
}

TEST(Trace, TakesASeedThatADevicesOperatorLeftOnTheHostForItsResult) {
  const auto x = at::empty({3}, c10::kMeta);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mul", "Tensor");
  const auto with_seed = [&](int seed) {
    detail::Trace trace(c10::kMeta);
    const std::array<c10::IValue, 3> values{x, x, at::scalar_tensor(seed)};
    const std::span all(values);
    trace.add({"aten::mul", &op, all.first(2), all.last(1)});
    trace.add({"aten::mul", &op, all.last(2), {}});
    return trace;
  };
  EXPECT_EQ(with_seed(1).change_since(with_seed(2)), "");
}

TEST(Trace, NamesAnOperatorOnAnotherDevice) {
  const auto scalar = at::scalar_tensor(1);
  EXPECT_THAT(trace_of([] { at::rand({3}); }).obstacle(), mentions("aten::rand", "on cpu"));
  EXPECT_THAT(trace_of([&] { scalar.to(c10::kMeta); }).obstacle(), mentions("aten::_to_copy"));
}

}  // namespace
}  // namespace lockstep::test

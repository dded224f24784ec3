#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

namespace lockstep {
namespace detail {

/// Calls `first`. A backward may then call `again`, with the values of `inputs`.
void run_recomputed(const std::vector<at::Tensor>& inputs, const std::function<void()>& first,
                    std::function<void(const std::vector<at::Tensor>&)> again);

}  // namespace detail

/// Returns `body(arguments...)`, but keeps none of its activations. A backward calls a copy of it
/// again, with the same random numbers, precision and buffers, so gradients keep their bits. It
/// needs no plugin, and while gradients are off it is a plain call.
///
/// Whatever the body refers to must last until then, unchanged. So pass local variables as
/// arguments, which are copied, or capture them by value. It throws UsageError, here or in the
/// backward, for a body that it cannot repeat.
///
/// Effects on anything but tensors and generators happen twice. Autocast's cache and TorchScript's
/// optimizer are off inside, so a body that would use either may round differently.
template <typename Body, typename... Arguments>
auto recompute(Body body, Arguments... arguments) {
  const auto call = [&] { return std::invoke(body, arguments...); };
  if (!c10::GradMode::is_enabled()) return call();

  // Tensors are kept apart, so that a recomputation around this one can drop them.
  std::vector<at::Tensor> inputs;
  const auto for_each_tensor = [](std::tuple<Arguments...>& all, const auto& visit) {
    [[maybe_unused]] const auto one = [&]<typename Argument>(Argument& argument) {
      if constexpr (std::is_same_v<Argument, at::Tensor>) visit(argument);
      if constexpr (std::is_same_v<Argument, std::vector<at::Tensor>>) {
        for (at::Tensor& item : argument) visit(item);
      }
    };
    std::apply([&](auto&... each) { (one(each), ...); }, all);
  };
  std::tuple<Arguments...> others(arguments...);
  for_each_tensor(others, [&](at::Tensor& input) { inputs.push_back(std::exchange(input, {})); });
  auto again = [body, others, for_each_tensor](const std::vector<at::Tensor>& values) {
    auto all = others;
    std::size_t next = 0;
    for_each_tensor(all, [&](at::Tensor& input) { input = values[next++]; });
    auto fresh = body;
    static_cast<void>(std::apply(fresh, all));
  };

  if constexpr (std::is_void_v<decltype(call())>) {
    detail::run_recomputed(inputs, call, std::move(again));
  } else {
    std::optional<decltype(call())> result;
    detail::run_recomputed(
        inputs, [&] { result.emplace(call()); }, std::move(again));
    return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

}  // namespace lockstep

#include "hooks/host_hooks.h"

#include <lockstep/core/detail/text.h>

namespace lockstep::detail {

void HostHooks::describe(Occasion occasion, Report& report) {
  share_options();
  report.summary.gradient_hooks = !on_gradients.empty();
  if (occasion != Occasion::step) return;
  for (StepHooks* observer : observers) observer->describe(occasion, report);
  require(!swaps_.active(),
          "step() was called inside swap_in(), whose end would undo the update; end that scope "
          "first");
  report.summary.later_hooks =
      !on_step.empty() || (!deferred_ && !(on_update.empty() && on_overflow.empty()));
  settings.for_each([&](const Setting& setting) {
    if (started_ && !setting.lasts) return;
    std::string& value = report.settings[setting.name];
    value += (value.empty() ? "" : " and ") + setting.value();
  });
}

void HostHooks::begin_backward() {
  for (StepHooks* observer : observers) observer->begin_backward();
}

void HostHooks::end_share(std::int64_t turn) {
  for (StepHooks* observer : observers) observer->end_share(turn);
}

void HostHooks::reset() {
  for (StepHooks* observer : observers) observer->reset();
}

void HostHooks::begin_step(HostCode& host) {
  for (StepHooks* observer : observers) observer->begin_step(host);
  run(host, before_step);
}

void HostHooks::gradients_final(HostCode& host) {
  run(host, on_gradients);
}

void HostHooks::begin_update() {
  for (StepHooks* observer : observers) observer->begin_update();
}

void HostHooks::before_result() {
  for (StepHooks* observer : observers) observer->before_result();
}

void HostHooks::result_known(HostCode& host, const StepResult& result) {
  run(host, result.overflowed() ? on_overflow : on_update, result);
  for (StepHooks* observer : observers) observer->result_known(host, result);
}

void HostHooks::end_step(HostCode& host, const StepResult& result) {
  started_ = true;
  // A joined rank has taken the others' options.
  host.run([&] { share_options(); });
  run(host, on_step, result);
  for (StepHooks* observer : observers) observer->end_step(host, result);
}

void HostHooks::recover(Peers& peers, bool failed) {
  for (StepHooks* observer : observers) observer->recover(peers, failed);
}

void HostHooks::throw_failed_save(const CallSite& site) {
  for (StepHooks* observer : observers) observer->throw_failed_save(site);
}

bool HostHooks::has_prompt_hook() const {
  bool found = false;
  for (const auto* list : {&on_update, &on_overflow}) {
    list->for_each([&](const ResultHook& hook) { found = found || hook.timing == Timing::prompt; });
  }
  return found;
}

}  // namespace lockstep::detail

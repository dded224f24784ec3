#include <lockstep/training/detail/updater.h>

namespace lockstep::detail {

void PlainUpdater::finalize(double factor) {
  for (const at::Tensor& buffer : work_.gradients.buffers()) {
    if (factor != 1) buffer.mul_(factor);
  }
  work_.gradients.show_final(false);
}

Updater::Update PlainUpdater::update(Peers& /*peers*/, double factor, bool is_final,
                                     std::int64_t number) {
  if (!is_final) finalize(factor);
  Update update{.outcome = std::make_shared<Outcome>(Outcome::Kind::attempted, number, status()),
                .unfused = work_.parameters.optimizers()};
  for (const std::size_t i : work_.layout.managed()) {
    if (work_.parameters[i].optimizer >= 0) update.results.push_back(work_.parameters[i].tensor);
  }
  return update;
}

}  // namespace lockstep::detail

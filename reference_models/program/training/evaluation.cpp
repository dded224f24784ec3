#include "training/evaluation.h"

#include "output/sound_writer.h"
#include "synthesis.h"

namespace lockstep::vocoder {

double validation_loss(Replica& replica, const Corpus& corpus, const Settings& settings) {
  const World& world = replica.plugin().world();
  const auto section = world.long_section("validating");
  const at::NoGradGuard no_grad;
  // Each clip's total and length, so that the sum has one order on any number of ranks.
  const at::Tensor terms =
      at::zeros({static_cast<int64_t>(corpus.held_out_size()), 2}, at::kDouble);
  for (size_t clip = world.rank(); clip < corpus.held_out_size(); clip += world.size()) {
    const auto example = corpus.held_out_example(clip, settings.validation_frames);
    if (!example) continue;
    const auto batch = stack({&*example, 1}, world.device());
    const auto loss =
        replica.plugin().forward([&] { return replica.model().loss(batch.audio, batch.mel); });
    const at::Tensor own = terms[static_cast<int64_t>(clip)].fill_(batch.audio.numel());
    own[0].mul_(loss.item<double>());
  }
  world.all_reduce(terms);
  const at::Tensor sums = terms.sum(0);
  return (sums[0] / sums[1]).item<double>();
}

double write_sample(Replica& replica, const Corpus& corpus, const Settings& settings,
                    const RunPaths& paths) {
  const auto example = corpus.showcase(settings.validation_frames);
  if (!example) throw Error(corpus.showcase_name() + " is unusable");
  SoundWriter recording(paths.recording(), settings.shape.audio.sample_rate);
  recording.write(
      {example->audio.const_data_ptr<float>(), static_cast<size_t>(example->audio.numel())});
  recording.finish();

  const fs::path sample = paths.sample(replica.plugin().steps());
  replica.plugin().forward([&] {
    Sampling sampling(replica.model());
    TensorMel mel(example->mel, settings.shape.audio.hop);
    synthesize_file(sampling, mel, sample, {.temperature = settings.temperature});
  });
  return mel_distance(*open_recording(paths.recording(), settings.shape, /*scale=*/false), sample,
                      settings.shape);
}

}  // namespace lockstep::vocoder

#include "training/run_report.h"

#include <algorithm>

#include "config_file.h"
#include "data/mel_files.h"
#include "output/page.h"
#include "training/run_log.h"

namespace lockstep::vocoder {
namespace {

constexpr size_t kRecentSteps = 20;
constexpr double kShownDecibels = 60;

std::vector<Point> finite_points(std::vector<Point> points) {
  std::erase_if(points, [](const Point& point) { return !std::isfinite(point.value); });
  return points;
}

/// The loss scale at each skipped step.
std::vector<Point> skipped_points(History& metrics) {
  std::vector<Point> points;
  const auto& scales = metrics["loss_scale"];
  const auto& skipped = metrics["skipped"];
  for (size_t n = 0; n < std::min(scales.size(), skipped.size()); ++n) {
    if (skipped[n].value != 0) points.push_back(scales[n]);
  }
  return points;
}

Facts run_headline(History& metrics, History& validation, const Settings& settings,
                   const RunSummary& summary) {
  Facts figures{{"steps", std::to_string(metrics["step"].size())},
                {"skipped", std::to_string(skipped_points(metrics).size())}};
  if (const auto losses = finite_points(metrics["loss"]); !losses.empty()) {
    const auto recent = std::span(losses).last(std::min(losses.size(), kRecentSteps));
    double sum = 0;
    for (const Point& point : recent) sum += point.value;
    figures.emplace_back("loss, last " + count_of(std::ssize(recent), "step"),
                         fixed(sum / static_cast<double>(recent.size()), 3));
  }
  if (const auto losses = finite_points(validation["loss"]); !losses.empty()) {
    const Point best = std::ranges::min(losses, {}, &Point::value);
    figures.emplace_back("best held-out loss, step " + fixed(best.step, 0), fixed(best.value, 3));
  }
  if (const auto& distances = validation["mel_distance"]; !distances.empty()) {
    figures.emplace_back("mel distance", fixed(distances.back().value, 1) + " dB");
  }
  if (summary.timed_steps > 0) {
    const auto samples = static_cast<double>(summary.timed_steps * settings.batch_size);
    figures.emplace_back("samples a second", fixed(samples / summary.times.training(), 1));
  }
  return figures;
}

/// The recording beside the first and the latest sample, all on the recording's colour scale.
void add_sounds(Page& page, const RunPaths& paths, const Settings& settings,
                const std::string& showcase, std::vector<Point> samples) {
  std::erase_if(samples, [&](const Point& sample) {
    return !fs::exists(paths.sample(std::llround(sample.step)));
  });
  if (samples.empty() || !fs::exists(paths.recording())) return;
  if (samples.size() > 2) samples.erase(samples.begin() + 1, samples.end() - 1);

  const double scale = reference_models::MelFeatures(settings.shape).decibels_per_unit();
  const auto decibels = [&](const fs::path& wav) {
    const auto source = open_recording(wav, settings.shape, /*scale=*/false);
    return source->read(0, source->extent().frames) * scale;
  };
  const auto floor = decibels(paths.recording()).max() - kShownDecibels;
  const auto add = [&](const std::string& title, const fs::path& wav) {
    page.add_sound(title, (decibels(wav) - floor) / kShownDecibels, wav);
  };
  add("Recording: " + showcase, paths.recording());
  for (const Point& sample : samples) {
    add("Step " + fixed(sample.step, 0) + ": " + fixed(sample.value, 1) + " dB away",
        paths.sample(std::llround(sample.step)));
  }
}

}  // namespace

void write_run_report(const RunPaths& paths, const Settings& settings, const RunSummary& summary) {
  History metrics = read_history(paths.metrics());
  History validation = read_history(paths.validation());
  Page page("Training run", summary.description + ". Data from " + summary.corpus + ".");
  page.add_headline(run_headline(metrics, validation, settings, summary));
  page.add_chart({"Loss",
                  {{"training", metrics["loss"]},
                   {"held out", validation["loss"], /*dots=*/true},
                   {"held out, averaged weights", validation["average_loss"], /*dots=*/true}}});
  page.add_chart(
      {"Gradient norm", {{"before clipping", metrics["grad_norm"]}}, /*logarithmic=*/true});
  page.add_chart({"Loss scale",
                  {{"scale", metrics["loss_scale"]},
                   {"skipped step", skipped_points(metrics), /*dots=*/true}}});
  add_sounds(page, paths, settings, summary.showcase, validation["mel_distance"]);
  page.add_chart({"Mel distance", {{"decibels", validation["mel_distance"], /*dots=*/true}}});
  page.add_chart({"Learning rate", {{"rate", metrics["lr"]}}});
  if (summary.timed_steps > 0) {
    page.add_shares("Time a step on rank 0, last " + count_of(summary.timed_steps, "step"),
                    summary.times.per_step(summary.timed_steps));
  }
  if (summary.timed_steps > 0 && summary.waits.size() > 1) {
    Facts waits;
    for (const double seconds : summary.waits) {
      waits.emplace_back(
          "rank " + std::to_string(waits.size()),
          fixed(1000 * seconds / static_cast<double>(summary.timed_steps), 1) + " ms a step");
    }
    page.add_facts("Waiting for other ranks: the slowest waits least", waits);
  }
  const OptionValues values = parse_config(to_config(settings), "settings");
  page.add_facts("Settings", {values.begin(), values.end()});
  page.write(paths.report());
}

}  // namespace lockstep::vocoder

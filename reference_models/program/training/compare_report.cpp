#include <ATen/Parallel.h>

#include "output/page.h"
#include "training/compare.h"

namespace lockstep::vocoder {
namespace {

constexpr const char* kTitle = "Lockstep against one device";

}  // namespace

std::string comparison_text(const Comparison& comparison) {
  return c10::str(
      check_table(comparison.checks), "\nspeed with ", count_of(at::get_num_threads(), "thread"),
      " a process: Lockstep ", fixed(comparison.lockstep.samples_per_second, 1),
      " samples/s, one process ", fixed(comparison.stock.samples_per_second, 1), " samples/s\n",
      comparison.passed ? "PASSED: the replicas are bitwise equal, and train as one device does"
                        : "FAILED: the ranks do not train as one device does");
}

void require_own_report(const fs::path& file) {
  if (std::error_code error; !fs::is_regular_file(file, error) || Page::has_title(file, kTitle))
    return;
  throw UsageError(file.string() + " exists, and is no report of this command; give another --out");
}

void write_comparison_report(const Comparison& comparison, const fs::path& file) {
  const Trajectory& ours = comparison.lockstep;
  const Trajectory& stock = comparison.stock;
  std::vector<Point> differences = ours.losses;
  for (size_t n = 0; n < differences.size(); ++n) {
    differences[n].value = std::abs(differences[n].value - stock.losses[n].value);
  }

  Page page(kTitle, comparison.description +
                        (comparison.is_exact ? ", against the same shares in one process."
                                             : ", against stock LibTorch in one process in fp32."));
  page.add_headline({{"result", comparison.passed ? "Passed" : "Failed"},
                     {"steps", std::to_string(ours.losses.size())},
                     {"skipped", std::to_string(comparison.skips.size())},
                     {"samples a second, Lockstep", fixed(ours.samples_per_second, 1)},
                     {"samples a second, one process", fixed(stock.samples_per_second, 1)}});
  page.add_checks(comparison.checks);
  page.add_chart({"Loss", {{"Lockstep", ours.losses}, {"one process", stock.losses}}});
  page.add_chart({"Difference in loss",
                  {{"absolute; rounding grows as training goes on", differences}},
                  /*logarithmic=*/true});
  page.add_chart({"Gradient norm",
                  {{"Lockstep", ours.grad_norms}, {"one process", stock.grad_norms}},
                  /*logarithmic=*/true});
  page.add_chart(
      {"Loss scale",
       {{"scale", comparison.loss_scales}, {"skipped step", comparison.skips, /*dots=*/true}}});
  page.add_shares("Time a step on rank 0", comparison.phases);
  page.write(file);
}

}  // namespace lockstep::vocoder

#include "training/compare.h"

#include <lockstep/ddp/detail/forwarding_transport.h>

#include "process.h"
#include "support/ranks.h"
#include "training/batches.h"

namespace lockstep::vocoder {
namespace {

using Compare = Program;

TEST_F(Compare, PassesForBothModelsAtEveryLevel) {
  // At the presets' own width, which the tolerances are for.
  const std::string input = " --data clips --device cpu --mels 8 --frames 2 ";
  for (const auto& [model, level, ranks] : {std::tuple{kFloWaveNet, "O0", 3},
                                            {kFloWaveNet, "O1", 2},
                                            {kFloWaveNet, "O2", 3},
                                            {kFloWaveNet, "O2 --dtype fp16 --accumulate 2", 2},
                                            {kWaveGlow, "O0", 2},
                                            {kWaveGlow, "O1", 3},
                                            {kWaveGlow, "O2", 2}}) {
    const Outcome outcome =
        succeed(c10::str("compare", input, model, "--steps 12 --batch-size 4 --out . --ranks ",
                         ranks, " --opt-level ", level));
    EXPECT_THAT(outcome.out, HasSubstr(c10::str("over ", ranks, " ranks")));
    EXPECT_THAT(outcome.out, HasSubstr("gradient at step 12"));
    EXPECT_THAT(outcome.out, HasSubstr("PASSED"));
  }
  EXPECT_THAT(contents(folder / "comparison.html"), HasSubstr("<b>Passed</b>"));
}

TEST_F(Compare, DemandsEqualityWithShares) {
  const Outcome outcome =
      succeed("compare" + kSmallInput + kWaveGlow +
              "--steps 6 --batch-size 7 --shares 4 --ranks 3 --opt-level O2 --out .");
  EXPECT_THAT(outcome.out, HasSubstr("weights that differ from one device's in any bit"));
  EXPECT_THAT(outcome.out, HasSubstr("PASSED"));
}

enum class Fault : uint8_t { none, dropped_bucket, wrong_divisor, lost_contribution };

/// Spoils the reduction of gradients: of all the sums, only theirs are this large.
class FaultyTransport final : public detail::ForwardingTransport {
 public:
  FaultyTransport(std::shared_ptr<Transport> inner, int rank, const Fault& fault)
      : rank_(rank), fault_(&fault) {
    wrap(std::move(inner));
  }

  std::unique_ptr<detail::Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    if (tensor.is_floating_point() && tensor.numel() > 1000) {
      if (*fault_ == Fault::dropped_bucket)
        return ForwardingTransport::all_reduce(tensor.clone(), op);
      if (*fault_ == Fault::wrong_divisor) tensor.mul_(1.5);
      if (*fault_ == Fault::lost_contribution && rank_ == 1) tensor.zero_();
    }
    return ForwardingTransport::all_reduce(tensor, op);
  }

 private:
  int rank_;
  const Fault* fault_;
};

RANKS_TEST(PlantedFaults, FailTheComparison, .sizes = {3}) {
  const World& world = rank.world();
  // The World outlives this function, and its transport reads the fault.
  static Fault fault = Fault::none;
  detail::wrap_transport(world, [&](std::shared_ptr<detail::Transport> inner) {
    return std::make_shared<FaultyTransport>(std::move(inner), world.rank(), fault);
  });
  const Log quiet = [](const std::string&) {};
  std::unique_ptr<Corpus> corpus;
  for (const char* level : {"O0", "O2"}) {
    const Settings settings = resolve_settings({{"opt-level", level},
                                                {"steps", "6"},
                                                {"batch-size", "3"},
                                                {"blocks", "1"},
                                                {"layers", "1"},
                                                {"width", "16"},
                                                {"mels", "8"},
                                                {"frames", "2"}});
    if (!corpus) corpus = open_corpus(world, settings, quiet);
    for (const auto& [planted, symptom] : {std::pair{Fault::none, ""},
                                           {Fault::dropped_bucket, "replicas"},
                                           {Fault::wrong_divisor, "gradient at step"},
                                           {Fault::lost_contribution, "gradient at step"}}) {
      fault = planted;
      const Comparison comparison = compare(world, settings, *corpus, quiet);
      SCOPED_TRACE(c10::str(level, ", fault ", static_cast<int>(fault), "\n",
                            check_table(comparison.checks)));
      EXPECT_EQ(comparison.passed, fault == Fault::none);
      if (!world.is_main() || fault == Fault::none) continue;
      std::string failed;
      for (const Check& check : comparison.checks) failed += check.passed() ? "" : check.name;
      EXPECT_THAT(failed, HasSubstr(symptom));
    }
    fault = Fault::none;
  }
}

}  // namespace
}  // namespace lockstep::vocoder

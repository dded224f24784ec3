#include "training/fixture.h"

namespace lockstep::test {
namespace {

using detail::Indices;
using detail::Layout;

TEST(Layout, IsAFunctionOfTheManagedSet) {
  const Bench bench;
  // A weight has 36 elements and a bias 6, and each starts at a multiple of 32.
  const Layout::Options options{.bucket_bytes = 42 * 4};
  Layout at_once(bench.parameters, options);
  at_once.manage({0, 1, 2, 3});
  Layout in_turn(bench.parameters, options);
  in_turn.manage({3, 1});
  EXPECT_NE(in_turn.hash(), at_once.hash());
  in_turn.manage({2, 0});
  EXPECT_EQ(in_turn.hash(), at_once.hash());

  for (const Layout* layout : {&at_once, &in_turn}) {
    const auto& buckets = layout->buckets();
    ASSERT_EQ(buckets.size(), 2);
    EXPECT_EQ(buckets[0].members, (Indices{3, 2}));
    EXPECT_EQ(std::pair(buckets[0].run.begin, buckets[0].run.size), std::pair(96L, 70L));
    EXPECT_EQ(std::pair(buckets[1].run.begin, buckets[1].run.size), std::pair(0L, 70L));
    EXPECT_EQ((*layout)[1].bucket, 1);
  }
}

TEST(Layout, ShardsCoverEachElementOnce) {
  const Bench bench;
  bench.net.biases[0].requires_grad_(false);
  for (const int shards : {1, 2, 3, 7}) {
    Layout layout(bench.parameters, {.shards = shards});
    // Frozen parameters may be resized before they are trained.
    bench.net.biases[0].set_data(seeded({50 * shards}, 0));
    layout.manage({0, 1, 2, 3});
    for (std::size_t i = 0; i < bench.parameters.size(); ++i) {
      std::int64_t end = 0;
      for (int shard = 0; shard < shards; ++shard) {
        EXPECT_EQ(layout.part(i, shard).begin, end);
        end += layout.part(i, shard).size;
      }
      EXPECT_EQ(end, bench.parameters[i].tensor.numel());
    }
  }
}

TEST(Layout, TheKernelsTableIsKeptUntilItChanges) {
  Bench bench;
  detail::Gradients& gradients = bench.work.gradients;
  gradients.manage({0, 1});
  const kernels::Segment* rows = gradients.table().data();
  gradients.clear();
  EXPECT_EQ(gradients.table().data(), rows);
  EXPECT_EQ(rows[2].size, 0);
  gradients.manage({2});
  for (const std::size_t i : {0, 1, 2})
    EXPECT_EQ(gradients.table()[i].grad, gradients[i].data_ptr());
}

}  // namespace
}  // namespace lockstep::test

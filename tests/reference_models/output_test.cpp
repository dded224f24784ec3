#include <fcntl.h>
#include <unistd.h>

#include "fixtures.h"
#include "output/chart.h"
#include "output/console.h"

namespace lockstep::vocoder {
namespace {

TEST(Console, RedrawsABarOnATerminal) {
  ::setenv("TERM", "xterm", 1);
  const int screen = ::posix_openpt(O_RDWR | O_NOCTTY);
  if (screen < 0) GTEST_SKIP() << "there is no pseudo-terminal";
  ::unlockpt(screen);
  std::FILE* terminal = ::fdopen(::open(::ptsname(screen), O_WRONLY | O_NOCTTY), "w");
  ASSERT_NE(terminal, nullptr);
  {
    Console console(terminal, terminal);
    console.show(R"({"step":50,"loss":-1.5,"loss_scale":65536,"skipped":false})", 100, 4);
    console.warn("bad\033[2J.wav");
    console.show(R"({"step":100,"loss":null,"skipped":true})", 100, 4);
  }
  std::fclose(terminal);
  std::string shown;
  for (char c = 0; ::read(screen, &c, 1) == 1;) shown += c;
  ::close(screen);
  EXPECT_THAT(shown, testing::StartsWith("\r[####....] 50/100  loss -1.5  loss_scale 65536\033[K"
                                         "\r\033[Kbad?[2J.wav\r\n"
                                         "\r[########] 100/100  loss nan  skipped  0:00 left  "));
  EXPECT_THAT(shown, testing::EndsWith(" samples/s\033[K\r\n"));
}

TEST(Charts, StaySmallAndKeepASpike) {
  Series series{"loss"};
  for (int step = 1; step <= 200000; ++step) series.points.push_back({1.0 * step, step % 2 * 1.0});
  series.points[777].value = 500;
  series.points[778].value = NAN;
  const std::string html = chart_html({"Loss", {series}});
  EXPECT_LT(html.size(), 20000);
  EXPECT_THAT(html, HasSubstr(">500</text>"));
  EXPECT_THAT(html, Not(HasSubstr("nan")));
  EXPECT_THAT(chart_html({"Norm", {{"zero", {{1, 0}}}}, /*logarithmic=*/true}),
              HasSubstr("Nothing"));
}

TEST(Charts, ShowAConstantAtItsOwnScale) {
  for (const auto& [value, label] :
       {std::pair{1e-3, ">0.001<"}, {0.0, ">0<"}, {-6e4, ">-60000<"}}) {
    EXPECT_THAT(chart_html({"Rate", {{"rate", {{1, value}, {2, value}}}}}), HasSubstr(label));
  }
}

}  // namespace
}  // namespace lockstep::vocoder

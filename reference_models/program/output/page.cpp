#include "output/page.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/StringUtil.h>

#include <fstream>
#include <sstream>

namespace lockstep::vocoder {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 14px/1.4 system-ui, sans-serif; color: #1c2330; background: #f3f5f8;
       max-width: 1280px; margin: 0 auto; padding: 20px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 14px; margin: 0 0 6px }
p { color: #586174; margin: 2px 0 14px }
main { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)) }
section { background: #fff; border: 1px solid #dde2ea; border-radius: 8px; padding: 12px }
.wide { grid-column: 1 / -1 }
.headline { display: flex; flex-wrap: wrap; gap: 8px 44px; color: #586174 }
.headline b { display: block; font-size: 21px; color: #1c2330 }
.facts { columns: 230px; color: #586174 } .facts b { color: #1c2330; font-weight: 500 }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; padding: 4px 12px 4px 0; overflow-wrap: normal }
tr + tr { border-top: 1px solid #edf0f4 }
.ok { color: #17753c } .failed { color: #c22525; font-weight: 600 }
.bar { height: 12px; background: #2563c9; border-radius: 2px }
.legend { font-size: 12px; color: #586174 } .legend span { margin-right: 12px }
svg, img, audio { display: block; width: 100% } svg text { font-size: 11px; fill: #586174 }
img { height: 130px; border-radius: 4px; margin-bottom: 8px } audio { height: 34px }
)";

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const auto group = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t n = 0; n < group.size(); ++n)
      bits |= static_cast<uint8_t>(group[n]) << (16 - 8 * n);
    for (size_t n = 0; n < 4; ++n)
      text += n <= group.size() ? kDigits[bits >> (18 - 6 * n) & 63] : '=';
  }
  return text;
}

/// A 24-bit BMP, the one format that browsers show and that needs no compressor. Its rows run from
/// the bottom up, as mel bands do.
std::string spectrogram_bitmap(const at::Tensor& mel) {
  // Blue, green and red of a ramp from near black through purple and orange to pale yellow.
  const auto stops = at::tensor({12, 2, 2, 120, 18, 80, 120, 55, 182, 95, 135, 251, 190, 252, 252});
  const auto palette = at::upsample_linear1d(stops.view({5, 3}).t().unsqueeze(0).to(at::kFloat),
                                             {256}, /*align_corners=*/true)[0];
  const auto levels = (mel.clamp(0, 1) * 255).to(at::kLong).flatten();
  const auto rows = palette.t().index_select(0, levels).to(at::kByte).reshape({mel.size(0), -1});
  const auto pixels = at::constant_pad_nd(rows, {0, -rows.size(1) & 3}).contiguous();

  constexpr int64_t kHeaders = 54;
  constexpr int64_t kOnePlaneOf24Bits = 1 | 24 << 16;
  std::string bytes = "BM";
  for (const int64_t field :
       std::initializer_list<int64_t>{kHeaders + pixels.numel(), 0, kHeaders, 40, mel.size(1),
                                      mel.size(0), kOnePlaneOf24Bits}) {
    for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(field >> shift);
  }
  bytes.resize(kHeaders);
  return bytes.append(static_cast<const char*>(pixels.const_data_ptr()), pixels.numel());
}

}  // namespace

Page::Page(const std::string& title, const std::string& subtitle)
    : html_(c10::str("<!doctype html>\n<html lang='en'><meta charset='utf-8'>"
                     "<meta name='viewport' content='width=device-width'><title>",
                     escape_html(title), "</title><style>", kStyle, "</style><h1>",
                     escape_html(title), "</h1><p>", escape_html(subtitle), "</p><main>\n")) {}

void Page::add_card(const std::string& title, const std::string& html, const std::string& kind) {
  html_ +=
      c10::str("<section class='", kind, "'>",
               title.empty() ? "" : "<h2>" + escape_html(title) + "</h2>", html, "</section>\n");
}

void Page::add_headline(const Facts& figures) {
  std::string html;
  for (const auto& [label, value] : figures) {
    html += c10::str("<div><b>", escape_html(value), "</b>", escape_html(label), "</div>");
  }
  add_card("", html, "wide headline");
}

void Page::add_checks(const std::vector<Check>& checks) {
  std::string html = "<table><tr><th>Check<th>Difference<th>Tolerance<th>Result<th>";
  for (const Check& check : checks) {
    html += c10::str("<tr><td>", escape_html(check.name), "<td>", significant(check.difference, 2),
                     "<td>", significant(check.tolerance, 2),
                     check.passed() ? "<td class='ok'>ok" : "<td class='failed'>failed", "<td>",
                     escape_html(check.remark));
  }
  add_card("", html + "</table>", "wide");
}

void Page::add_chart(const Chart& chart) {
  add_card(chart.title, chart_html(chart));
}

void Page::add_shares(const std::string& title,
                      const std::vector<std::pair<std::string, double>>& milliseconds) {
  double total = 0;
  for (const auto& part : milliseconds) total += part.second;
  std::string html = "<table>";
  for (const auto& [name, time] : milliseconds) {
    html += c10::str("<tr><td>", escape_html(name), "<td>", fixed(time, 1),
                     "&nbsp;ms<td style='width:35%'><div class='bar' style='width:",
                     fixed(total > 0 ? 100 * time / total : 0, 1), "%'></div>");
  }
  add_card(title, html + "</table>");
}

void Page::add_sound(const std::string& title, const at::Tensor& mel, const fs::path& wav) {
  std::ostringstream sound;
  sound << std::ifstream(wav, std::ios::binary).rdbuf();
  add_card(title, c10::str("<img alt='Mel spectrogram' src='data:image/bmp;base64,",
                           base64(spectrogram_bitmap(mel)),
                           "'><audio controls src='data:audio/wav;base64,", base64(sound.str()),
                           "'></audio>"));
}

void Page::add_facts(const std::string& title, const Facts& facts) {
  std::string html = "<div class='facts'>";
  for (const auto& [name, value] : facts) {
    html += c10::str("<div>", escape_html(name), " <b>", escape_html(value), "</b></div>");
  }
  add_card(title, html + "</div>", "wide");
}

bool Page::has_title(const fs::path& file, const std::string& title) {
  const std::string empty = Page(title, "").html_;
  std::string start(empty.find("<style>"), ' ');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return empty.starts_with(start);
}

void Page::write(const fs::path& path) const {
  write_file(path, html_ + "</main></html>\n");
}

}  // namespace lockstep::vocoder

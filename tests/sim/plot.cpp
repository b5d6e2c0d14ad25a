
#include <algorithm>
#include <format>

#include "tests/sim/report.h"

namespace allot::sim {
namespace {

constexpr int kColumns = 3;
constexpr int kPanelWidth = 340;
constexpr int kPanelHeight = 180;
constexpr int kLegendHeight = 30;
constexpr double kLeft = 52;
constexpr double kTop = 26;
constexpr double kWidth = 272;
constexpr double kHeight = 126;

struct Series {
  const char* name;
  double TokenSample::* value;
  const char* style;
};
constexpr std::array<Series, 4> kSeries{{
    {"offered", &TokenSample::offered, R"(stroke="#9aa3ad")"},
    {"one central limiter", &TokenSample::reference, R"(stroke="#f0b45a" stroke-width="3")"},
    {"admitted", &TokenSample::admitted, R"(stroke="#1565c0" stroke-width="1.3")"},
    {"limit", &TokenSample::limit, R"(stroke="#c62828" stroke-dasharray="4 3")"},
}};

// Returns the smallest of 1, 2 or 5 times a power of ten that is at least `value`.
double round_up_scale(double value) {
  const double power = std::pow(10, std::floor(std::log10(std::max(value, 1e-9))));
  for (const double step : {1, 2, 5}) {
    if (step * power >= value) return step * power;
  }
  return 10 * power;
}

std::string render_label(double x, double y, std::string_view anchor, std::string_view text) {
  return std::format(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, text);
}

std::string render_line(const ReportRow& row, const Series& series, double top) {
  const auto& samples = row.result.samples;
  std::string points;
  for (std::size_t n = 0; n < samples.size(); ++n) {
    const double value = samples[n].*series.value / to_seconds(row.result.sample_interval);
    const double x =
        kLeft + kWidth * (static_cast<double>(n) + 0.5) / static_cast<double>(samples.size());
    points += std::format("{:.0f},{:.0f} ", x, kTop + kHeight * (1 - std::min(1.0, value / top)));
  }
  return std::format(R"(<polyline fill="none" {} points="{}"/>)", series.style, points);
}

// A scenario's name has no character that means anything in XML.
std::string render_panel(const ReportRow& row) {
  double offered = 0;
  double admitted = 0;
  for (const TokenSample& sample : row.result.samples) {
    offered = std::max(offered, sample.offered);
    admitted = std::max(admitted, sample.admitted);
  }
  // Clips overload, which would otherwise flatten the other series.
  const double top =
      round_up_scale(std::min(offered, 4 * admitted) / to_seconds(row.result.sample_interval));
  std::string svg =
      std::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="none" stroke="#ccd"/>)",
                  kLeft, kTop, kWidth, kHeight);
  svg += render_label(kLeft, kTop - 7, "start",
                      std::format(R"(<tspan font-weight="bold">{}</tspan>: {:.1f}% of central)",
                                  row.scenario.name, 100 * row.result.admitted_ratio));
  svg += render_label(kLeft - 4, kTop + 9, "end", std::format("{:g}", top)) +
         render_label(kLeft - 4, kTop + kHeight, "end", "0");
  svg += render_label(kLeft + kWidth, kTop + kHeight + 13, "end",
                      std::format("{:g} s", to_seconds(row.scenario.duration)));
  for (const Series& series : kSeries) {
    // A per-key or concurrency limit has a different unit from the other series.
    const bool comparable =
        row.scenario.key_count == 1 && row.scenario.budget.kind != Kind::kConcurrency;
    if (series.value != &TokenSample::limit || comparable) svg += render_line(row, series, top);
  }
  return svg;
}

std::string render_legend() {
  std::string svg = render_label(kLeft, 18, "start", "Tokens a second:");
  double x = kLeft + 110;
  for (const Series& series : kSeries) {
    svg += std::format(R"(<path d="M{} 14h22" {}/>)", x, series.style) +
           render_label(x + 27, 18, "start", series.name);
    x += 45 + 6 * static_cast<double>(std::string_view(series.name).size());
  }
  return svg;
}

}  // namespace

std::string to_svg(std::span<const ReportRow> rows) {
  const auto count = static_cast<int>(rows.size());
  std::string svg = std::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="11">)"
      R"(<rect width="100%" height="100%" fill="white"/>{})",
      std::clamp(count, 2, kColumns) * kPanelWidth,
      (count + kColumns - 1) / kColumns * kPanelHeight + kLegendHeight, render_legend());
  for (int n = 0; n < count; ++n) {
    svg += std::format("\n<g transform=\"translate({} {})\">{}</g>", n % kColumns * kPanelWidth,
                       n / kColumns * kPanelHeight + kLegendHeight, render_panel(rows[n]));
  }
  return svg + "\n</svg>\n";
}

}  // namespace allot::sim

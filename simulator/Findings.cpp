#include "simulator/Findings.h"

#include "runtime/Error.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <iomanip>

namespace attnc::sim {
namespace {

namespace json = llvm::json;

json::Value number(double x) { return std::isfinite(x) ? json::Value(x) : nullptr; }

void addFields(json::Object &fields, const std::string &prefix, const Errors &errors) {
  for (auto [name, value] : {std::pair("cosine", errors.cosine()),
                             {"relative_l1", errors.relativeL1()},
                             {"rmse", errors.rmse()},
                             {"max_error", errors.largest},
                             {"mean_error", errors.mean()}})
    fields[prefix + name] = number(value);
}

std::string label(const std::string &text) { return concat(std::left, std::setw(27), text); }

std::string cell(double x) {
  return concat(std::scientific, std::setprecision(2), std::setw(12), x);
}

std::string line(const std::string &title, const Errors &errors) {
  return concat(label("  " + title), std::fixed, std::setprecision(7), std::setw(10),
                errors.cosine(), cell(errors.relativeL1()), cell(errors.rmse()),
                cell(errors.largest), cell(errors.mean()), "\n");
}

std::string rounded(double x) { return concat(std::setprecision(3), x); }

} // namespace

bool Findings::passes() const {
  // Quantising must not turn a finite result into NaN either, however faithful the kernel.
  return std::ranges::all_of(results, [](const Result &result) {
    return result.judged.passes() && std::isfinite(result.total.ours.largest);
  });
}

/// Of what the verdict alone would not tell.
static void addOutputNotes(const Findings &found, std::vector<std::string> &notes) {
  constexpr double kLargeError = 0.06, kSmallOutput = 1e-2;
  const auto &[name, dimensions, total, judged, quantising] = found.results.front();
  if (!std::isfinite(total.ours.largest))
    notes.push_back(concat("the output and fp64 differ in what is finite; fp64 reaches ",
                           rounded(found.largestOutput)));
  else if (found.isQuantised && !found.isForeign && total.ours.relativeL1() > kLargeError)
    notes.push_back(concat("8 bits do not suit these inputs: the error is ",
                           rounded(100 * total.ours.relativeL1()), "%, mostly from ",
                           quantising.relativeL1() > judged.ours.relativeL1()
                               ? "quantising the inputs"
                               : "rounding the weights"));
  if (found.largestOutput > 0 && found.largestOutput < kSmallOutput)
    notes.push_back(
        concat("the output is at most ", rounded(found.largestOutput),
               ", so the rule's allowance of 2e-5 could hide an error; read the relative L1"));
}

std::vector<std::string> Findings::notes() const {
  constexpr double kFar = 4, kLargeScore = 30;
  double usual = 1 / std::sqrt(headDim), ratio = std::abs(scale) / usual;
  double score = largestScores / std::max(liveRows, 1.0),
         weight = largestWeights / std::max(liveRows, 1.0);
  std::string effect =
      concat("a row's scores reach ", rounded(score), " and its largest weight is ",
             rounded(weight), " on average, and any rounding of Q, K or S grows with the scores");
  std::string comparison = concat("the scale ", rounded(scale), " is ", rounded(ratio),
                                  " times 1/sqrt(", headDim, ") = ", rounded(usual), ": ");
  std::vector<std::string> all;
  if (ratio > kFar) {
    all.push_back(comparison + effect);
    if (std::abs(scale * usual - 1) < 0.01)
      all.push_back(concat("that scale is sqrt(", headDim, "); its reciprocal was probably meant"));
  } else if (score > kLargeScore) {
    all.push_back("Q and K are large: " + effect);
  } else if (ratio < 1 / kFar && score < 1 / kFar && liveRows > 0) {
    all.push_back(comparison + "Q and K hardly affect the output, so their errors would not show");
  }
  if (hasNan)
    all.emplace_back("fp64 gives NaN too: a visible input or a score is not finite");
  if (!results.empty())
    addOutputNotes(*this, all);
  return all;
}

std::string Findings::text() const {
  std::string text;
  for (const auto &[name, dimensions, total, judged, quantising] : results) {
    text += label(name + " against fp64") +
            "    cosine relative L1        RMSE     largest        mean\n";
    text += line("plain attention", total.plain) + line(isForeign ? "given" : "attnc", total.ours);
    if (isQuantised) {
      text += line("quantising the inputs", quantising);
      text += isForeign ? line("plain quantised attention", judged.plain)
                        : line("the kernel's own", judged.ours);
    }
    text += concat(label("  allowed"), std::string(34, ' '), cell(judged.largestAllowed()),
                   judged.limitsMean ? cell(judged.meanAllowed()) : "", "\n");
    const Errors &errors = judged.passes() ? total.ours : judged.ours;
    if (errors.largest == 0)
      continue;
    text += "  worst:";
    for (auto [dimension, index] : llvm::zip(dimensions, errors.worst.index))
      text += dimension ? concat(" ", dimension, " ", index, ",") : "";
    text +=
        concat(std::setprecision(6), " ", errors.worst.value, " for ", errors.worst.truth, "\n");
  }
  if (checkedRows < rows)
    text += concat("sample   ", withCommas(checkedRows), " of ", withCommas(rows),
                   " rows; the others were searched for ",
                   searchedOnlyOutliers ? "outliers, NaN and infinity\n" : "gross errors\n");
  for (const std::string &note : notes())
    text += "note     " + note + "\n";
  bool isOwn = isQuantised && !isForeign && llvm::all_of(results, [](const Result &result) {
                 return std::isfinite(result.quantising.largest);
               });
  return concat(text, "verdict  ", isOwn ? "the kernel's own error is " : "",
                passes() ? "within" : "OUTSIDE", " the accuracy rule\n");
}

std::string Findings::json() const {
  json::Object report{
      {"passed", passes()}, {"rows", rows}, {"checked_rows", checkedRows}, {"notes", notes()}};
  for (const auto &[name, dimensions, total, judged, quantising] : results) {
    json::Object fields, worst;
    addFields(fields, "", total.ours);
    addFields(fields, "plain_", total.plain);
    if (isQuantised)
      addFields(fields, "quantization_", quantising);
    std::string prefix = isQuantised && !isForeign ? "kernel_" : "";
    addFields(fields, prefix, judged.ours);
    fields[prefix + "max_error_allowed"] = number(judged.largestAllowed());
    fields[prefix + "mean_error_allowed"] = number(judged.meanAllowed());
    const Errors &errors = judged.passes() ? total.ours : judged.ours;
    for (auto [dimension, index] : llvm::zip(dimensions, errors.worst.index))
      if (dimension)
        worst[dimension] = index;
    fields["worst"] = std::move(worst);
    report[name] = std::move(fields);
  }
  return llvm::formatv("{0}", json::Value(std::move(report)));
}

} // namespace attnc::sim

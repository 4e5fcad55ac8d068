#include "simulator/Judge.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/Outliers.h"
#include "simulator/RowFunction.h"

#include <random>

namespace attnc::sim {
namespace {

/// Budgets in products: for the sample, for the truth of all other rows, and where that is too
/// much, for the truth of those that stand out.
constexpr int64_t kSampleProducts = int64_t{1} << 33, kSearchProducts = int64_t{1} << 37,
                  kOutlierProducts = int64_t{1} << 34;
constexpr int64_t kFewestRows = 64;
/// Of rows that fail in one way, no more are needed for a verdict.
constexpr size_t kMostSuspects = 1024;

double doubleAt(int64_t address) { return loadAs<double>(pointerTo(address)); }

/// Visits them in order.
void forEachRow(const Call &call, function_ref<void(const RowPlace &, bool isAtEnd)> visit) {
  int64_t batch = call[Quantity::Batch], next = 0;
  for (int64_t b = 0; b <= batch; ++b) {
    Extent rows = b < batch ? Sequence(call, b).q : Extent{next};
    if (b == batch && call[Role::QStarts].given)
      rows.length = call[Role::Q].sizes[2] - next;
    next = rows.start + rows.length;
    for (int64_t head = 0; head < call[Quantity::Heads]; ++head)
      for (int64_t row = rows.start; row < next; ++row)
        visit({b, head, row}, row == rows.start || row == next - 1);
  }
}

int64_t rowsOf(const Operand &matrix) {
  return matrix.sizes[0] * matrix.sizes[1] * matrix.sizes[2];
}

/// Random rows, with an eighth as many again from the ends of sequences, where kernels go wrong.
std::vector<RowPlace> sampleOf(const Call &call, int64_t wanted) {
  auto share = [&](int64_t count) {
    return static_cast<double>(wanted) / static_cast<double>(count);
  };
  double ofAll = share(rowsOf(call[Role::Q])),
         ofEnds = ofAll + share(16 * call[Quantity::Batch] * call[Quantity::Heads]);
  std::mt19937_64 generator(1); // NOLINT(bugprone-random-generator-seed): a check must repeat.
  std::vector<RowPlace> places;
  forEachRow(call, [&](const RowPlace &place, bool isAtEnd) {
    if (std::uniform_real_distribution()(generator) < (isAtEnd ? ofEnds : ofAll) || places.empty())
      places.push_back(place);
  });
  return places;
}

int64_t productsOfRow(const Problem &problem, int64_t keys) {
  return std::max<int64_t>(keys, 1) * (problem.headDim + problem.vHeadDim);
}

RowResult resultAt(const Call &call, const RowPlace &place, int64_t width) {
  auto [b, head, row] = place;
  RowResult result{std::vector<double>(width)};
  for (int64_t j = 0; j < width; ++j)
    result.output[j] = doubleAt(call[Role::Out].at(b, head, row, j));
  result.lse = call[Role::Lse].given ? doubleAt(call[Role::Lse].at(b, head, row)) : 0;
  return result;
}

/// Infinite if any is not finite.
double magnitudeOf(ArrayRef<double> values) {
  double largest = 0;
  for (double x : values)
    largest = std::max(largest, std::isnan(x) ? HUGE_VAL : std::abs(x));
  return largest;
}

/// The largest error of a row's output, and that of its LSE.
std::array<double, 2> errorsOf(const RowResult &row, const RowResult &truth) {
  Errors output, lse;
  for (auto [x, y] : llvm::zip(row.output, truth.output))
    output.add(x, y);
  lse.add(row.lse, truth.lse);
  return {output.largest, lse.largest};
}

/// For a row's output and its LSE: whether it is less than half as far from `truth` as from
/// `other`.
std::array<bool, 2> isFarNearer(const RowResult &row, const RowResult &truth,
                                const RowResult &other) {
  std::array near = errorsOf(row, truth), far = errorsOf(row, other);
  return {2 * near[0] < far[0], 2 * near[1] < far[1]};
}

std::vector<Operand *> gradientsOf(Call &call) {
  std::vector<Operand *> all = {&call[Role::DQ], &call[Role::DK], &call[Role::DV]};
  for (Operand &gradient : call.gradients)
    if (gradient.given)
      all.push_back(&gradient);
  return all;
}

/// The passes that a call asks for.
struct Passes {
  Passes(const Bundle &bundle, const attnc_call *raw)
      : forward(bundle, raw, Call::Purpose::Reference) {
    if (readStruct(raw, "call").dout)
      backward = std::make_unique<Call>(bundle, raw, Call::Purpose::Reference, Direction::Backward);
  }
  std::vector<std::array<int64_t, 4>> shapes() const {
    std::vector all = {forward[Role::Out].sizes};
    for (const Operand *gradient : backward ? gradientsOf(*backward) : std::vector<Operand *>())
      all.push_back(gradient->sizes);
    return all;
  }

  Call forward;
  std::unique_ptr<Call> backward;
};

} // namespace

Judge::Judge(ModuleOp program, const Bundle &bundle, const attnc_judge_options &given)
    : program(program), bundle(bundle), options(given) {
  require(options.rows >= 0, "rows cannot be negative");
  for (auto [size, padded] : {std::pair(&options.head_dim, bundle.problem.headDim),
                              {&options.v_head_dim, bundle.problem.vHeadDim}}) {
    require(*size >= 0 && *size <= padded, "a head size of ", *size, " is not within the bundle's ",
            padded);
    *size = *size ? *size : padded;
  }
}

Judge::Rows Judge::compute(const Call &call, std::vector<RowPlace> places) const {
  Rows rows{std::move(places)};
  int32_t last = bundle.problem.quantize ? ATTNC_REFERENCE_QUANTIZED_PLAIN : ATTNC_REFERENCE_PLAIN;
  for (int32_t kind = 0; kind <= last; ++kind)
    rows.results.push_back(referenceRows(program, bundle, call, kind, rows.places));
  return rows;
}

void Judge::expect(const attnc_call *raw) {
  shapes.clear();
  Passes passes(bundle, raw);
  const Call &call = passes.forward;
  int64_t perRow = productsOfRow(bundle.problem, call[Quantity::KvLen]);
  int64_t wanted = options.rows ? options.rows : std::max(kSampleProducts / perRow, kFewestRows);
  sample = compute(call, sampleOf(call, passes.backward ? INT64_MAX : wanted));

  others.clear();
  int64_t products = 0;
  forEachRow(call, [&](const RowPlace &place, bool) {
    if (std::ranges::binary_search(sample.places, place))
      return;
    others.push_back(place);
    if (products <= kSearchProducts && place.sequence < call[Quantity::Batch])
      products += productsOfRow(bundle.problem, Sequence(call, place.sequence).kv.length);
  });
  truthOfOthers.clear();
  if (!others.empty() && products <= kSearchProducts)
    truthOfOthers = referenceRows(program, bundle, call, truthKind(), others);

  gradients.assign(passes.backward ? ATTNC_REFERENCE_PLAIN + 1 : 0, {});
  for (auto [kind, tensors] : llvm::enumerate(gradients)) {
    for (Operand *tensor : gradientsOf(*passes.backward)) {
      auto [n0, n1, n2, n3] = tensor->sizes;
      tensor->address = addressOf(tensors.emplace_back(n0 * n1 * n2 * n3).data());
      tensor->strides = {8 * n1 * n2 * n3, 8 * n2 * n3, 8 * n3, 8};
      // A packed batch has one entry for all its sequences.
      tensor->strides[0] *= n0 > 1 ? 1 : 0;
    }
    computeReference(program, bundle, *passes.backward, Direction::Backward,
                     static_cast<int32_t>(kind));
  }
  shapes = passes.shapes();
}

Findings::Result &Judge::resultNamed(const std::string &name,
                                     const std::array<const char *, 4> &dimensions, double factor) {
  auto found = std::ranges::find(findings.results, name, &Findings::Result::name);
  if (found != findings.results.end())
    return *found;
  bool isLse = name == "lse";
  Accuracy rule{!isLse, bundle.problem.dtype == ATTNC_F32 && !isLse ? 0 : factor};
  return findings.results.emplace_back(name, dimensions, rule, rule);
}

void Judge::record(Findings::Result &result, double value, const Errors::Index &index, bool isExact,
                   function_ref<double(int32_t)> reference) const {
  double truth = reference(ATTNC_REFERENCE_TRUTH), plain = reference(ATTNC_REFERENCE_PLAIN);
  result.total.add(value, plain, truth, index);
  if (bundle.problem.quantize) {
    double quantised = reference(ATTNC_REFERENCE_QUANTIZED);
    result.quantising.add(quantised, truth);
    plain = reference(ATTNC_REFERENCE_QUANTIZED_PLAIN);
    if (!options.foreign && isExact)
      plain += truth - quantised;
    else if (!options.foreign)
      truth = quantised;
  }
  result.judged.add(value, plain, truth, index);
}

void Judge::addRows(const Call &call, const Rows &rows) {
  const char *batch = bundle.problem.packed ? nullptr : "batch";
  Findings::Result &output = resultNamed("output", {batch, "head", "row", "column"}, 2);
  // A kernel may take any row in 16 bits instead.
  std::vector<std::array<bool, 2>> isExact(rows.places.size());
  for (auto [i, place] : llvm::enumerate(rows.places)) {
    auto [b, head, row] = place;
    if (bundle.problem.quantize) {
      isExact[i] = isFarNearer(resultAt(call, place, options.v_head_dim),
                               rows.results[ATTNC_REFERENCE_TRUTH][i],
                               rows.results[ATTNC_REFERENCE_QUANTIZED][i]);
    }
    for (int64_t j = 0; j < options.v_head_dim; ++j)
      record(output, doubleAt(call[Role::Out].at(b, head, row, j)), {b, head, row, j},
             isExact[i][0], [&](int32_t kind) { return rows.results[kind][i].output[j]; });
    const RowResult &truth = rows.results[ATTNC_REFERENCE_TRUTH][i];
    for (double x : truth.output) {
      findings.hasNan |= std::isnan(x);
      findings.largestOutput = std::fmax(findings.largestOutput, std::abs(x));
    }
    if (truth.largestWeight > 0) {
      findings.largestScores += truth.largestScore;
      findings.largestWeights += truth.largestWeight;
      ++findings.liveRows;
    }
  }
  findings.checkedRows += std::ssize(rows.places);
  if (!call[Role::Lse].given)
    return;
  Findings::Result &lse = resultNamed("lse", {batch, "head", "row"}, 2);
  for (auto [i, place] : llvm::enumerate(rows.places))
    record(lse, doubleAt(call[Role::Lse].at(place.sequence, place.head, place.row)),
           {place.sequence, place.head, place.row}, isExact[i][1],
           [&](int32_t kind) { return rows.results[kind][i].lse; });
}

int32_t Judge::truthKind() const {
  return bundle.problem.quantize && !options.foreign ? ATTNC_REFERENCE_QUANTIZED
                                                     : ATTNC_REFERENCE_TRUTH;
}

void Judge::addRowsThatAreNotFinite(const Call &call) {
  std::vector<RowPlace> suspects, chosen;
  for (const RowPlace &place : others)
    if (RowResult row = resultAt(call, place, options.v_head_dim);
        std::isinf(magnitudeOf(row.output)) || std::isnan(row.lse))
      suspects.push_back(place);
  // Where there are too many, they are thinned evenly.
  size_t stride = suspects.size() / std::max(sample.places.size(), kMostSuspects) + 1;
  for (size_t i = 0; i < suspects.size(); i += stride)
    chosen.push_back(suspects[i]);
  if (!chosen.empty())
    addRows(call, compute(call, chosen));
}

void Judge::searchOthers(const Call &call) {
  if (truthOfOthers.size() == others.size()) {
    addGrossRows(call, others, truthOfOthers);
    return;
  }
  findings.searchedOnlyOutliers = true;
  std::vector<RowSummary> summaries;
  for (const RowPlace &place : others) {
    RowResult row = resultAt(call, place, options.v_head_dim);
    summaries.push_back({magnitudeOf(row.output), row.lse});
  }
  int64_t affordable = kOutlierProducts / productsOfRow(bundle.problem, call[Quantity::KvLen]);
  std::vector<RowPlace> places;
  for (size_t i :
       findOutliers(summaries, std::clamp<size_t>(affordable, kFewestRows, 4 * kMostSuspects)))
    if (std::isfinite(summaries[i].magnitude) && !std::isnan(summaries[i].lse))
      places.push_back(others[i]);
  addGrossRows(call, places, referenceRows(program, bundle, call, truthKind(), places));
}

/// The worst of many rows may exceed what a sample allows by chance. So a row counts only if its
/// error is also far beyond plain attention's in that row, and no small part of the row's values.
void Judge::addGrossRows(const Call &call, ArrayRef<RowPlace> places, ArrayRef<RowResult> truths) {
  constexpr double kTimesPlain = 8, kPartOfRow = 1.0 / 16;
  SmallVector<double, 2> bySample = {resultNamed("output", {}, 2).judged.largestAllowed()};
  if (call[Role::Lse].given)
    bySample.push_back(resultNamed("lse", {}, 2).judged.largestAllowed());
  auto excessOf = [&](size_t i, const std::array<double, 2> &plain) {
    std::array errors = errorsOf(resultAt(call, places[i], options.v_head_dim), truths[i]);
    std::array scales = {magnitudeOf(truths[i].output), 1.0};
    double excess = 0;
    for (size_t which = 0; which < bySample.size(); ++which) {
      double allowed =
          std::max({bySample[which], kTimesPlain * plain[which], kPartOfRow * scales[which]});
      excess = std::fmax(excess, std::isinf(errors[which]) ? HUGE_VAL : errors[which] / allowed);
    }
    return excess;
  };

  std::vector<std::pair<double, size_t>> suspects;
  for (size_t i = 0; i < places.size(); ++i)
    if (double excess = excessOf(i, {}); excess > 1)
      suspects.emplace_back(excess, i);
  if (suspects.empty())
    return;
  std::ranges::sort(suspects, std::greater());
  suspects.resize(std::min(suspects.size(), kMostSuspects));
  std::vector<RowPlace> chosen, gross;
  for (auto [excess, i] : suspects)
    chosen.push_back(places[i]);
  Rows rows = compute(call, chosen);
  for (auto [suspect, plain] : llvm::zip(suspects, rows.results.back()))
    if (excessOf(suspect.second, errorsOf(plain, truths[suspect.second])) > 1)
      gross.push_back(places[suspect.second]);
  if (!gross.empty())
    addRows(call, compute(call, gross));
}

void Judge::addGradients(Call &call) {
  constexpr size_t kMatrices = 3;
  for (auto [which, tensor] : llvm::enumerate(gradientsOf(call))) {
    std::array<const char *, 4> dimensions = {bundle.problem.packed ? nullptr : "batch", "head",
                                              "row", "column"};
    auto [n0, n1, n2, n3] = tensor->sizes;
    int64_t width = which < kMatrices
                        ? (tensor == &call[Role::DV] ? options.v_head_dim : options.head_dim)
                        : n3;
    if (which >= kMatrices) {
      dimensions = {"i", "j", "k", "l"};
      std::fill(dimensions.begin() +
                    std::ssize(bundle.parameters[tensor - call.gradients.data()].sizes),
                dimensions.end(), nullptr);
    }
    Findings::Result &result =
        resultNamed(concat(which < kMatrices ? "" : "d", tensor->name), dimensions, 3);
    for (int64_t i = 0; i < n0 * n1 * n2; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        Errors::Index at = {i / (n1 * n2), i / n2 % n1, i % n2, j};
        record(result, doubleAt(tensor->at(at[0], at[1], at[2], j)), at, false,
               [&](int32_t kind) { return gradients[kind][which][i * n3 + j]; });
      }
    }
  }
}

void Judge::add(const attnc_call *raw) {
  Passes passes(bundle, raw);
  const Call &call = passes.forward;
  require(passes.shapes() == shapes, "the results are not those of the call that was expected");
  findings.isQuantised = bundle.problem.quantize != ATTNC_QUANTIZE_NONE;
  findings.isForeign = options.foreign != 0;
  findings.scale = call.scale;
  findings.headDim = options.head_dim;
  findings.rows += rowsOf(call[Role::Q]);
  addRows(call, sample);
  searchOthers(call);
  addRowsThatAreNotFinite(call);
  if (passes.backward)
    addGradients(*passes.backward);
}

} // namespace attnc::sim

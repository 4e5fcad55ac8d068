#include "runtime/Arrangement.h"

#include <utility>

namespace attnc {
namespace {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows;

/// The queries or the keys.
struct Side {
  Role matrix, starts;
  Quantity length;

  Quantity operator[](Placement which) const { return quantityOf(which, matrix == Role::K); }
};
constexpr Side kQueries{Role::Q, Role::QStarts, Quantity::QLen},
    kKeys{Role::K, Role::KvStarts, Quantity::KvLen};
constexpr std::array kSides = {kQueries, kKeys};

bool isPaged(const Call &call) { return call[Role::KvLens].given; }
bool isRagged(const Call &call) { return isPaged(call) || call[Role::QStarts].given; }

int64_t valueOf(const Call &call, const TokenOrder::Count &count) {
  int64_t value = count.factor;
  for (int32_t scalar : count.scalars)
    value = combine(Formula::Kind::Multiply, value, call.parameters[scalar].number);
  return value;
}

TokenLayout layoutOf(const Call &call, const TokenOrder &order, int64_t length, int64_t first) {
  return {order, length, [&](const TokenOrder::Count &count) { return valueOf(call, count); },
          first};
}

/// The position of the first query or key, in a sequence that has so many.
int64_t firstOf(const Call &call, const Side &side, int64_t queries, int64_t keys) {
  int64_t ofKeys = call[Role::KvOffset].number;
  if (side.matrix == Role::K)
    return ofKeys;
  if (!call[Quantity::AlignEnd])
    return call[Role::QOffset].number;
  return (call[Role::KvWhole].given ? call[Role::KvWhole].number : ofKeys + keys) - queries;
}

/// Whether the host can see its scalars, and they describe a grid.
bool hasGrid(const Call &call, const TokenOrder &order) {
  auto areAtLeast = [&](const TokenOrder::Count &count, int64_t least) {
    return std::ranges::all_of(count.scalars, [&](int32_t index) {
      const Operand &scalar = call.parameters[index];
      return scalar.given && scalar.address == 0 && scalar.number >= least;
    });
  };
  int64_t frame = 1;
  for (size_t axis = 1; axis < order.axes.size(); ++axis) {
    const TokenOrder::Count &size = order.axes[axis].size;
    if (!areAtLeast(size, 1) || valueOf(call, size) < 2)
      return false;
    frame = combine(Formula::Kind::Multiply, frame, valueOf(call, size));
  }
  return frame <= TokenOrder::kMostFrameTokens && areAtLeast(order.start, 0) &&
         valueOf(call, order.start) < TokenOrder::kMostRows;
}

/// Whether the host can see that no position is beyond an order's.
bool hasSmallPositions(const Call &call) {
  int64_t longest = std::max(call[Quantity::QLen], call[Quantity::KvLen]);
  return std::ranges::all_of(
      std::array{Role::QOffset, Role::KvOffset, Role::QWhole, Role::KvWhole}, [&](Role role) {
        return call[role].address == 0 && call[role].number + longest < TokenOrder::kMostRows;
      });
}

/// Whether a tensor map's coordinate reaches all of it.
bool isInReach(const Operand &matrix) {
  __int128 span = 0;
  for (size_t dimension = 0; dimension < 3; ++dimension)
    span += __int128{matrix.sizes[dimension]} * matrix.strides[dimension];
  return span < TokenOrder::kOffsetBytes << 31;
}

bool areInReach(const Call &call) {
  for (Role matrix : {Role::Q, Role::K, Role::V, Role::DOut})
    if (!isInReach(call[matrix]))
      return false;
  // The two parts of Q are joined in the workspace, in rows of at most 1 KiB.
  Operand joined = call[Role::Q];
  joined.strides = {0, 0, combine(Formula::Kind::Multiply, joined.sizes[0] << 10, joined.sizes[1])};
  return !call[Role::QTail].given || isInReach(joined);
}

int64_t mostRows(const TokenOrder &order, int64_t tokens) {
  return std::min(tokens * order.mostStretch() / kBrickRows, TokenOrder::kMostRows);
}

bool isLongEnough(const Call &call, const TokenOrder &order) {
  return std::min(call[Quantity::QLen], call[Quantity::KvLen]) >= order.fewestTokens &&
         !call[Role::Q].isEmpty() && call[Quantity::Batch] > 0;
}

/// Whether a decode bundle's splits are neither asked for, nor needed to fill the GPU.
bool needsNoSplits(const Call &call, const TokenOrder &order) {
  constexpr int64_t kFewestHeads = 8;
  const Operand &q = call[Role::Q];
  return !call[Quantity::Splits] && !call[Quantity::SplitSize] && !call[Quantity::OmitSink] &&
         combine(Formula::Kind::Multiply, q.sizes[0] * q.sizes[1], q.sizes[2]) >=
             kFewestHeads * order.fewestTokens;
}

/// A bound on the rows of any number of tokens.
struct RowBound {
  int64_t stretch, slack;

  /// It holds whatever the frames are, and is the tighter one for long sequences.
  static RowBound ofPadding(const TokenLayout &layout) {
    return {(layout.paddedFrame * kBrickRows + layout.frame - 1) / layout.frame,
            kBrickRows + (layout.brick[0] - 1) * layout.paddedFrame};
  }
  int64_t rows(int64_t tokens, int64_t sequences = 1) const {
    return combine(Formula::Kind::Add, tokens * stretch / kBrickRows,
                   combine(Formula::Kind::Multiply, sequences, slack));
  }
};

/// Makes room for a side's rows. `padding` is null if the grid is not known.
void bound(Call &call, const TokenOrder &order, const Side &side, const RowBound *padding) {
  int64_t longest = call[side[Placement::Tokens]] = call[side.length];
  int64_t total = call[side.matrix].sizes[2], batch = call[Quantity::Batch];
  RowBound ofAll{order.mostStretch(), 0};
  call[side.length] = mostRows(order, longest);
  if (padding) {
    call[side.length] = std::min(call[side.length], padding->rows(longest));
    if (padding->rows(total, batch) < ofAll.rows(total))
      ofAll = *padding;
  }
  call[side[Placement::Stretch]] = ofAll.stretch;
  call[side[Placement::Slack]] = ofAll.slack;
}

/// The rule by which kernels give a sequence of a ragged call its grids.
bool suits(const TokenLayout &layout, const TokenOrder &order, bool isPaged) {
  return layout.length >= order.fewestTokens && layout.sizes[0] >= order.fewestFrames(isPaged) &&
         layout.rows() <= mostRows(order, layout.length);
}

/// A guess from the sizes, since the lengths are on the device.
bool mayGain(const Call &call, const TokenOrder &order, const Side &side) {
  int64_t longest = call[side.length], total = call[side.matrix].sizes[2];
  int64_t mean = call[side.starts].given ? total / call[Quantity::Batch] : longest;
  if (std::max(longest, call[side.starts].given ? total : 0) > TokenOrder::kMostRaggedTokens ||
      mean < order.fewestTokens)
    return false;
  // A chunk of queries is taken to start with a frame.
  int64_t first = side.matrix == Role::Q && call[Quantity::AlignEnd] && isPaged(call)
                      ? valueOf(call, order.start)
                      : std::max<int64_t>(firstOf(call, side, longest, call[Quantity::KvLen]), 0);
  TokenLayout layout =
      layoutOf(call, order, longest < total || isPaged(call) ? longest : mean, first);
  if (mean >= longest && (side.matrix == Role::Q || !isPaged(call)))
    return suits(layout, order, isPaged(call));
  return layout.sizes[0] >= order.fewestFrames(isPaged(call)) &&
         RowBound::ofPadding(layout).stretch <= order.mostStretch();
}

bool arrangeRagged(Call &call, const TokenOrder &order) {
  if (!mayGain(call, order, kQueries) || !mayGain(call, order, kKeys))
    return false;
  RowBound padding = RowBound::ofPadding(layoutOf(call, order, 0, 0));
  for (const Side &side : kSides)
    bound(call, order, side, &padding);
  return true;
}

bool arrangeEven(Call &call, const TokenOrder &order) {
  int64_t queries = call[Quantity::QLen], keys = call[Quantity::KvLen];
  for (const Side &side : kSides) {
    TokenLayout layout =
        layoutOf(call, order, call[side.length], firstOf(call, side, queries, keys));
    // The program may count on tokens outside the grid being before its start, or past its limit.
    int64_t limit = order.axes[0].size.factor;
    bool mayHaveTail = order.hasRest && (limit == TokenOrder::kMostRows ||
                                         limit == layout.firstFrame + layout.sizes[0]);
    if (layout.first < 0 || (layout.firstFrame > 0 && layout.start > 0) || layout.sizes[0] == 0 ||
        (!mayHaveTail && layout.tokensAfter() > 0) ||
        layout.rows() > mostRows(order, layout.length)) {
      disarrange(call);
      return false;
    }
    call[side.length] = layout.rows();
    call[side[Placement::Tokens]] = layout.length;
    call[side[Placement::FirstToken]] = layout.first;
    call[side[Placement::Before]] = layout.start;
    call[side[Placement::FirstFrame]] = layout.firstFrame;
    call[side[Placement::Frames]] = layout.sizes[0];
  }
  return true;
}

} // namespace

bool arrange(Call &call, const TokenOrder &order, bool decodes) {
  if (!isLongEnough(call, order) || (decodes && !needsNoSplits(call, order)) ||
      !hasSmallPositions(call) || !hasGrid(call, order) || !areInReach(call))
    return false;
  return isRagged(call) ? arrangeRagged(call, order) : arrangeEven(call, order);
}

void disarrange(Call &call) {
  for (const Side &side : kSides)
    if (int64_t tokens = std::exchange(call[side[Placement::Tokens]], 0))
      call[side.length] = tokens;
}

bool arrangeForSizes(Call &call, const TokenOrder &order) {
  if (!isLongEnough(call, order))
    return false;
  for (const Side &side : kSides) {
    if (order.readsScalars()) {
      bound(call, order, side, nullptr);
      continue;
    }
    TokenLayout layout = layoutOf(call, order, call[side.length], 0);
    RowBound padding = RowBound::ofPadding(layout);
    bound(call, order, side, &padding);
    if (!order.hasRest)
      call[side.length] = std::min(call[side.length], layout.rows());
  }
  return true;
}

ArrangedSequence::ArrangedSequence(const Call &call, const TokenOrder &order, int64_t index,
                                   const RowSpan &queries, const RowSpan &keys)
    : queries(queries), keys(keys) {
  bool hasGrids = order.exists();
  for (auto [side, span] : {std::pair(kQueries, &this->queries), {kKeys, &this->keys}}) {
    int64_t longest = call[order.exists() ? side[Placement::Tokens] : side.length];
    hasGrids &= !isRagged(call) || span->length <= longest;
    span->length = std::min(span->length, longest);
    if (!order.exists())
      continue;
    layouts.push_back(layoutOf(call, order, span->length,
                               firstOf(call, side, this->queries.length,
                                       std::min(keys.length, call[kKeys[Placement::Tokens]]))));
    hasGrids &= !isRagged(call) || suits(layouts.back(), order, isPaged(call));
    span->start = RowBound{call[side[Placement::Stretch]], call[side[Placement::Slack]]}.rows(
        span->start, index);
  }
  if (!hasGrids) {
    layouts.clear();
    return;
  }
  this->queries.length = layouts[0].rows();
  this->keys.length = layouts[1].rows();
}

void ArrangedSequence::describe(attnc_tile_report &report) const {
  if (layouts.empty())
    return;
  const TokenLayout &ofQueries = layouts[0], &ofKeys = layouts[1];
  report.q_rows = queries.length;
  report.kv_rows = keys.length;
  report.q_first = ofQueries.first;
  report.kv_first = ofKeys.first;
  report.grid_rank = static_cast<int32_t>(ofKeys.sizes.size());
  report.grid_start =
      static_cast<int32_t>(ofKeys.first + ofKeys.start - ofKeys.firstFrame * ofKeys.frame);
  static_assert(std::size(attnc_tile_report{}.grid) == TokenOrder::kMostAxes);
  std::ranges::copy(ofKeys.sizes, report.grid);
  std::ranges::copy(ofKeys.brick, report.brick);
  report.grid[0] = static_cast<int32_t>(
      std::max(ofQueries.firstFrame + ofQueries.sizes[0], ofKeys.firstFrame + ofKeys.sizes[0]));
}

} // namespace attnc

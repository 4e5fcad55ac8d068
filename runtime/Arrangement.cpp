#include "runtime/Arrangement.h"

namespace attnc {
namespace {

constexpr std::array kSides = {std::pair(Role::Q, Quantity::QLen),
                               std::pair(Role::K, Quantity::KvLen)};

int64_t valueOf(const Call &call, const TokenOrder::Count &count) {
  int64_t value = count.factor;
  for (int32_t scalar : count.scalars)
    value = combine(Formula::Kind::Multiply, value, call.parameters[scalar].number);
  return value;
}

TokenLayout layoutOf(const Call &call, const TokenOrder &order, Role matrix) {
  return {order, call[matrix].sizes[2],
          [&](const TokenOrder::Count &count) { return valueOf(call, count); }};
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

/// Whether positions are the rows of Q and of K.
bool isWhole(const Call &call) {
  for (Role role : {Role::QOffset, Role::KvOffset})
    if (call[role].address != 0 || call[role].number != 0)
      return false;
  for (auto [whole, matrix] : {std::pair(Role::QWhole, Role::Q), {Role::KvWhole, Role::K}})
    if (call[whole].given &&
        (call[whole].address != 0 || call[whole].number != call[matrix].sizes[2]))
      return false;
  return !call[Quantity::AlignEnd] || call[Role::Q].sizes[2] == call[Role::K].sizes[2];
}

/// Whether a tensor map's coordinate reaches all of it.
bool isInReach(const Operand &matrix) {
  __int128 span = 0;
  for (size_t dimension = 0; dimension < 3; ++dimension)
    span += __int128{matrix.sizes[dimension]} * matrix.strides[dimension];
  return span < TokenOrder::kOffsetBytes << 31;
}

int64_t mostRows(const TokenOrder &order, int64_t tokens) {
  return std::min(tokens * order.mostRowsPercent / 100, TokenOrder::kMostRows);
}

bool isLongEnough(const Call &call, const TokenOrder &order) {
  return std::min(call[Role::Q].sizes[2], call[Role::K].sizes[2]) >= order.fewestTokens &&
         !call[Role::Q].isEmpty();
}

} // namespace

bool arrange(Call &call, const TokenOrder &order) {
  if (!isLongEnough(call, order) || !isWhole(call) || !hasGrid(call, order))
    return false;
  for (Role matrix : {Role::Q, Role::K, Role::V, Role::DOut})
    if (!isInReach(call[matrix]))
      return false;
  if (call[Role::QTail].given) {
    // The two parts are joined in the workspace, in rows of at most 1 KiB.
    Operand joined = call[Role::Q];
    joined.strides = {0, 0,
                      combine(Formula::Kind::Multiply, joined.sizes[0] << 10, joined.sizes[1])};
    if (!isInReach(joined))
      return false;
  }
  for (auto [matrix, length] : kSides) {
    TokenLayout layout = layoutOf(call, order, matrix);
    // The program may count on tokens after the grid being past its limit.
    int64_t limit = order.axes[0].size.factor;
    bool mayHaveTail =
        order.hasRest && (limit == TokenOrder::kMostRows || limit == layout.sizes[0]);
    if (layout.sizes[0] == 0 || (!mayHaveTail && layout.tokensAfter() > 0) ||
        layout.rows() > mostRows(order, layout.length)) {
      disarrange(call);
      return false;
    }
    call[length] = layout.rows();
  }
  return true;
}

void disarrange(Call &call) {
  for (auto [matrix, length] : kSides)
    call[length] = call[matrix].sizes[2];
}

bool arrangeForSizes(Call &call, const TokenOrder &order) {
  if (!isLongEnough(call, order))
    return false;
  for (auto [matrix, length] : kSides) {
    call[length] = mostRows(order, call[matrix].sizes[2]);
    if (order.readsScalars())
      continue;
    // A shorter sequence may have nearly a frame more after its grid.
    TokenLayout layout = layoutOf(call, order, matrix);
    int64_t more = order.hasRest ? layout.frame : 0;
    call[length] = std::min(call[length], layout.rows() + more);
  }
  return true;
}

void describeTiles(const Call &call, const Variant &variant, attnc_tile_report &report) {
  report.block_m = variant.tiles.blockM;
  report.block_n = variant.tiles.blockN;
  report.q_rows = report.kv_rows = report.grid_rank = report.grid_start = 0;
  std::ranges::fill(report.grid, 0);
  std::ranges::fill(report.brick, 0);
  const TokenOrder &order = variant.order;
  if (!order.exists())
    return;
  bool hasMoreKeys = call[Role::K].sizes[2] > call[Role::Q].sizes[2];
  TokenLayout layout = layoutOf(call, order, hasMoreKeys ? Role::K : Role::Q);
  report.q_rows = call[Quantity::QLen];
  report.kv_rows = call[Quantity::KvLen];
  report.grid_rank = static_cast<int32_t>(layout.sizes.size());
  report.grid_start = static_cast<int32_t>(layout.start);
  static_assert(std::size(attnc_tile_report{}.grid) == TokenOrder::kMostAxes);
  std::ranges::copy(layout.sizes, report.grid);
  std::ranges::copy(layout.brick, report.brick);
}

} // namespace attnc

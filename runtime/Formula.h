// Launch arithmetic as data: the compiler writes it and the runtime evaluates it for each call.
// The enumerators here are stored in bundles, so new ones go at the end.
#ifndef ATTNC_RUNTIME_FORMULA_H
#define ATTNC_RUNTIME_FORMULA_H

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>

namespace attnc {

/// What an order of tokens makes of a call's queries, or of its keys.
enum class Placement : uint8_t {
  Tokens, // what QLen or KvLen was before it counted rows
  // Where all sequences are alike, these are as in TokenLayout.
  FirstToken,
  Before,
  FirstFrame,
  Frames,
  // Otherwise, n tokens have at most n x Stretch / 128 + Slack rows.
  Stretch,
  Slack,
  Count
};

/// Numbers that describe a call.
enum class Quantity : uint8_t {
  Batch,
  Heads,
  KvHeads,
  QLen, // of the longest sequence, at most
  KvLen,
  ScaleBits,
  AlignEnd,
  Multiprocessors,
  WorkspaceAddress,
  PlanAddress,
  PlanIsGiven,
  Splits,           // 0 if the caller leaves it open
  DropoutThreshold, // a weight is dropped if its 32 random bits are below this
  DropoutScaleBits,
  DropoutSeed,
  DropoutOffset,
  StoredTileCap,
  Round,
  SplitSize, // 0 if the caller leaves it open
  OmitSink,
  // These three are what the host could not prove.
  MayHideRows,      // 1 if a row of the pass's inputs may be in no visible pair
  CheckedSequences, // whose indices a kernel must check: none, all, or the first, which is like all
  CheckedHeads,     // likewise, all or the first
  ListAddress,      // in the caller's plan, or 0 if the call must list its own work
  Parts,            // of a merge whose parts lie apart
  // Of a write to a cache.
  IsAligned, // 1 if each kWriteRun elements of a row can move as one word
  IsInterleaved,
  QueriesStay,
  OfQueries, // a place for each Placement
  OfKeys = OfQueries + static_cast<uint8_t>(Placement::Count),
  WorkspaceBudget = OfKeys + static_cast<uint8_t>(Placement::Count), // of the backward pass
  StoredTileCapIsGiven,
  PoolQ, // the queries and the keys over which statistics sum weights
  PoolKv,
  PooledHeads, // of those sums
  Count
};

constexpr Quantity quantityOf(Placement which, bool ofKeys) {
  return static_cast<Quantity>(static_cast<int>(ofKeys ? Quantity::OfKeys : Quantity::OfQueries) +
                               static_cast<int>(which));
}

/// A call's tensors and values, besides the program's parameters.
enum class Role : uint8_t {
  Q, // these five have the dimensions [batch, heads, rows, dim]; a packed batch counts as one
  K, // for a paged cache, [pages, heads, rows, dim]
  V,
  Out,
  Lse,
  QStarts,
  KvStarts,
  QOffset,
  KvOffset,
  QWhole,
  KvWhole,
  PartialCounts,
  PartialIndices,
  FullCounts,
  FullIndices,
  DropoutState,
  DOut, // with the dimensions of what they are the gradients or the tangents of
  DLse,
  DQ,
  DK,
  DV,
  PageTable,
  KvLens,
  PartOuts, // in a merge, these two, Out and Lse have the caller's dimensions
  PartLses,
  QScale, // these three are [batch, heads]; scales for each token have K's first dimensions
  KScale,
  VScale,
  QTail, // Q's columns from v_head_dim on. It is `given` if Q lacks them.
  Count,

  // Every launch pays for each role, so these reuse places that their calls do not need.
  MaxScores = DLse,
  Entropy = DLse,
  Pooled = DOut, // these three have the dimensions of block lists
  TopIndices = DQ,
  TopCounts = DK,
  RowBases = PartLses,  // in the workspace
  FirstPart = QStarts,  // the output and LSE of each of a round's parts
  NewK = PartialCounts, // these two have the dimensions of Q; K and V are the caches
  NewV,
  Slots,
  BatchIndex,
  NewLens,
  NewTable,
  Cos,
  Sin,
  Positions
};

/// One launch merges this many parts that lie apart.
constexpr int64_t kPartsInRound = 8;
constexpr Role partRole(int64_t part, bool isLse) {
  return static_cast<Role>(static_cast<int64_t>(Role::FirstPart) + 2 * part + (isLse ? 1 : 0));
}
static_assert(partRole(kPartsInRound - 1, true) < Role::PartOuts &&
              Role::Positions < Role::PageTable);

/// The consecutive elements of a row that one thread writes to a cache.
constexpr int64_t kWriteRun = 4;

/// Strides are in bytes, and 0 along a size of 1. A float's Number is its bits.
enum class Field : uint8_t {
  Given,
  Number,
  Address,
  Size,
  Stride = Size + 4,
  Dtype = Stride + 4,
  Count
};

/// An index into a list of formulas. Each uses only earlier ones.
using FormulaId = int32_t;

struct Formula {
  enum class Kind : uint8_t {
    Constant,  // a
    Quantity,  // Quantity a
    Role,      // Field b of Role a
    Parameter, // Field b of parameter a
    Gradient,  // Field b of the gradient of parameter a
    // The rest combine formulas a and b. They saturate, and a division by 0 gives 0.
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
    Less,
    ShiftLeft,
    CeilLog2, // of a alone
    Count
  };
  Kind kind = Kind::Constant;
  int64_t a = 0, b = 0;

  auto operator<=>(const Formula &) const = default;
};

/// Applies a kind from Add on to values. It is inline because a launch applies hundreds.
inline int64_t combine(Formula::Kind kind, int64_t a, int64_t b) {
  int64_t exact = 0;
  switch (kind) {
  case Formula::Kind::Add:
    return !__builtin_add_overflow(a, b, &exact) ? exact : a < 0 ? INT64_MIN : INT64_MAX;
  case Formula::Kind::Subtract:
    return !__builtin_sub_overflow(a, b, &exact) ? exact : a < 0 ? INT64_MIN : INT64_MAX;
  case Formula::Kind::Multiply:
    return !__builtin_mul_overflow(a, b, &exact) ? exact
           : (a < 0) != (b < 0)                  ? INT64_MIN
                                                 : INT64_MAX;
  case Formula::Kind::Divide:
    return b == 0 ? 0 : b == -1 && a == INT64_MIN ? INT64_MAX : a / b;
  case Formula::Kind::Min:
    return std::min(a, b);
  case Formula::Kind::Max:
    return std::max(a, b);
  case Formula::Kind::Less:
    return a < b ? 1 : 0;
  case Formula::Kind::ShiftLeft:
    return static_cast<int64_t>(
        std::clamp<__int128>(__int128{a} << std::clamp<int64_t>(b, 0, 63), INT64_MIN, INT64_MAX));
  case Formula::Kind::CeilLog2:
    return a <= 1 ? 0 : static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(a - 1)));
  default:
    return 0;
  }
}

} // namespace attnc

#endif

// An order of tokens in which a mask fills its tiles. docs/order.md describes it.
#ifndef ATTNC_RUNTIME_TOKENORDER_H
#define ATTNC_RUNTIME_TOKENORDER_H

#include <algorithm>
#include <cstdint>
#include <vector>

namespace attnc {

/// Some of a sequence's tokens are a grid in raster order. Kernels see *rows* instead: the tokens
/// before the grid, padded to whole bricks, then the grid brick by brick, then the tokens after it.
struct TokenOrder {
  /// A brick is a box of 2^7 rows, in raster order itself. Every tile lies within one.
  static constexpr int kBrickBits = 7;
  static constexpr int64_t kBrickRows = 1 << kBrickBits;
  /// A tensor map has five dimensions: one for columns, one for where a brick lies, and three for
  /// the axes along which it is thicker than 1.
  static constexpr int kMostAxes = 8, kMostThickAxes = 3;
  /// These keep every position, even one of padding, below 2^30.
  static constexpr int64_t kMostFrameTokens = 1 << 21, kMostRows = 1 << 28;
  /// The most tokens of a ragged call, so that its rows stay below that too.
  static constexpr int64_t kMostRaggedTokens = kMostRows / 4;
  /// The unit of the dimension for where a brick lies, whose coordinate has 31 bits.
  static constexpr int64_t kOffsetBytes = 16;

  /// A constant times some of the program's scalars, in ascending order.
  struct Count {
    int64_t factor = 1;
    std::vector<int32_t> scalars;

    bool operator==(const Count &) const = default;
  };
  struct Axis {
    Count size;
    int32_t brick = 1;
  };

  /// Outermost first, and empty for the caller's own order. A step along the first is a *frame*.
  /// Its size is only a limit: the grid has as many whole frames as the sequence.
  std::vector<Axis> axes;
  /// The tokens before the grid.
  Count start{0};
  /// Whether any tokens may lie outside the grid.
  bool hasRest = false;
  /// It serves sequences of at least so many tokens, with at most so many rows for every 100.
  int32_t fewestTokens = 0, mostRowsPercent = 0;

  bool exists() const { return !axes.empty(); }
  /// In a *ragged* call, which is packed or paged, each sequence has its own grid or none. TMA
  /// needs a brick's worth of frames to stop at the last, but rows from pages are gathered.
  int64_t fewestFrames(bool isPaged) const { return isPaged ? 1 : axes[0].brick; }
  /// `mostRowsPercent` for every 128 tokens.
  int64_t mostStretch() const {
    return std::clamp<int64_t>(mostRowsPercent * kBrickRows / 100, kBrickRows, 4 * kBrickRows);
  }
  bool readsScalars() const {
    return !start.scalars.empty() ||
           std::ranges::any_of(axes, [](const Axis &axis) { return !axis.size.scalars.empty(); });
  }

  /// The axes in the order in which bricks count along them, fastest first. Those along which
  /// bricks are thin come last, so that each residue of a dilation is one run of bricks.
  std::vector<size_t> numbering() const {
    std::vector<size_t> found;
    for (bool wantsThin : {false, true})
      for (size_t axis = axes.size(); axis-- > 0;)
        if ((axis > 0 && axes[axis].brick == 1) == wantsThin)
          found.push_back(axis);
    return found;
  }
};

/// An order for one sequence, in numbers.
class TokenLayout {
public:
  static constexpr int64_t kBrickRows = TokenOrder::kBrickRows;

  /// `valueOf` gives a Count's number. Sizes must be positive, and the start not negative. A
  /// chunk's tokens start at the position `first`, and its grid has the frames that it holds whole.
  TokenLayout(const TokenOrder &order, int64_t length, const auto &valueOf, int64_t first = 0)
      : first(first), start(valueOf(order.start)), length(length), numbering(order.numbering()) {
    for (const TokenOrder::Axis &axis : order.axes) {
      frame *= sizes.empty() ? 1 : valueOf(axis.size);
      sizes.push_back(valueOf(axis.size));
      brick.push_back(axis.brick);
      paddedFrame *= sizes.size() == 1 ? 1 : bricksAlong(sizes.size() - 1) * axis.brick;
    }
    firstFrame = (std::max<int64_t>(first - start, 0) + frame - 1) / frame;
    start += firstFrame * frame - first;
    sizes[0] = std::max<int64_t>(std::min((length - start) / frame, sizes[0] - firstFrame), 0);
    gridRows = bricksAlong(0) * brick[0] * paddedFrame;
  }

  /// All but `first` and `firstFrame` count within the chunk.
  int64_t first, firstFrame = 0, start, length, frame = 1, paddedFrame = 1;
  std::vector<int64_t> sizes, brick;

  int64_t tokensAfter() const { return length - start - sizes[0] * frame; }
  int64_t rows() const { return firstRow() + gridRows + tokensAfter(); }

  /// -1 for padding.
  int64_t tokenAt(int64_t row) const {
    if (row < firstRow())
      return row < start ? row : -1;
    if (row >= firstRow() + gridRows)
      return row < rows() ? length - (rows() - row) : -1;
    std::vector<int64_t> corner(sizes.size());
    int64_t number = (row - firstRow()) / kBrickRows;
    for (size_t axis : numbering) {
      corner[axis] = number % bricksAlong(axis) * brick[axis];
      number /= bricksAlong(axis);
    }
    int64_t token = start, stride = 1, inBrick = row % kBrickRows;
    for (size_t axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
      int64_t coordinate = corner[axis] + inBrick % brick[axis];
      if (coordinate >= sizes[axis])
        return -1;
      token += coordinate * stride;
      inBrick /= brick[axis];
    }
    return token;
  }

private:
  std::vector<size_t> numbering;
  int64_t gridRows = 0;

  int64_t firstRow() const { return (start + kBrickRows - 1) / kBrickRows * kBrickRows; }
  int64_t bricksAlong(size_t axis) const { return (sizes[axis] + brick[axis] - 1) / brick[axis]; }
};

} // namespace attnc

#endif

// Where a mask's visible pairs are.
#ifndef ATTNC_TOOLS_ATTNC_COVERAGE_H
#define ATTNC_TOOLS_ATTNC_COVERAGE_H

#include "tools/attnc/Job.h"

namespace attnc::command {

/// One sequence's and head's pairs, counted in a grid of cells. Only partial tiles are evaluated.
struct Coverage {
  Coverage(Job &job, int32_t sequence, int32_t head, int64_t mostRows, int64_t mostColumns);

  struct Cell {
    int64_t pairs = 0, visible = 0;
    bool touchesPartialTile = false;
  };

  /// For the tile sizes and the order of tokens. Cells follow that order.
  attnc_tile_report tiles{};
  int64_t queries, keys;
  /// The pairs along each side of a cell, and the size of the grid.
  int64_t cellRows, cellColumns, rows, columns;
  std::vector<Cell> cells;
  std::vector<uint8_t> classes;
  int64_t visible = 0;

  const Cell &at(int64_t row, int64_t column) const { return cells[row * columns + column]; }

private:
  void countInOrder(Job &job, int32_t sequence, int32_t head);
};

} // namespace attnc::command

#endif

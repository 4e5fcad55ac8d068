#include "tools/attnc/Coverage.h"

#include "attnc/simulator.h"
#include "tools/attnc/OrderView.h"

#include <numeric>

namespace attnc::command {

Coverage::Coverage(Job &job, int32_t sequence, int32_t head, int64_t mostRows, int64_t mostColumns)
    : classes(job.tileClasses(sequence, head)) {
  tiles = job.countTiles(sequence);
  queries = job.inputs.length(0, sequence);
  keys = job.inputs.length(1, sequence);
  int64_t allRows = tiles.grid_rank ? tiles.q_rows : queries,
          allColumns = tiles.grid_rank ? tiles.kv_rows : keys;
  cellRows = std::max<int64_t>(ceilDiv(allRows, mostRows), 1);
  cellColumns = std::max<int64_t>(ceilDiv(allColumns, mostColumns), 1);
  rows = ceilDiv(allRows, cellRows);
  columns = ceilDiv(allColumns, cellColumns);
  cells.resize(rows * columns);
  if (tiles.grid_rank) {
    countInOrder(job, sequence, head);
    return;
  }

  attnc_bundle_info info = job.info();
  PlacedCall onHost(job.inputs, PlacedCall::inPlace);
  int64_t tilesPerRow = ceilDiv(keys, info.block_n);
  std::vector<uint8_t> pairs;
  // Neighbouring tiles of one class are taken together.
  for (int64_t tile = 0, end = 0; tile < std::ssize(classes); tile = end) {
    do
      ++end;
    while (end % tilesPerRow != 0 && classes[end] == classes[tile]);
    attnc_mask_window window{sizeof window, sequence, head, tile / tilesPerRow * info.block_m,
                             tile % tilesPerRow * info.block_n};
    window.rows = std::min<int64_t>(info.block_m, queries - window.first_row);
    window.columns = std::min((end - tile) * info.block_n, keys - window.first_column);
    bool isPartial = classes[tile] == ATTNC_TILE_PARTIAL;
    if (isPartial) {
      pairs.resize(window.rows * window.columns);
      check(attnc_reference_mask(job.program.bundle(), &onHost.call, &window, pairs.data()));
    }

    for (int64_t row = 0, height = 0; row < window.rows; row += height) {
      int64_t q = window.first_row + row;
      height = isPartial ? 1 : std::min(cellRows - q % cellRows, window.rows - row);
      for (int64_t column = 0, width = 0; column < window.columns; column += width) {
        int64_t kv = window.first_column + column;
        width = std::min(cellColumns - kv % cellColumns, window.columns - column);
        int64_t seen = classes[tile] == ATTNC_TILE_FULL ? height * width : 0;
        if (isPartial) {
          auto first = pairs.begin() + row * window.columns + column;
          seen = std::accumulate(first, first + width, int64_t{0});
        }
        Cell &cell = cells[q / cellRows * columns + kv / cellColumns];
        cell = {cell.pairs + height * width, cell.visible + seen,
                cell.touchesPartialTile || isPartial};
        visible += seen;
      }
    }
  }
}

/// The reference takes runs of the caller's queries, so this goes through them in that order.
void Coverage::countInOrder(Job &job, int32_t sequence, int32_t head) {
  constexpr int64_t kRun = 128;
  TokenLayout ofQueries = layoutOf(tiles, queries, tiles.q_first),
              ofKeys = layoutOf(tiles, keys, tiles.kv_first);
  std::vector<int64_t> rowOf(queries), keyAt(tiles.kv_rows);
  for (int64_t row = 0; row < tiles.q_rows; ++row)
    if (int64_t query = ofQueries.tokenAt(row); query >= 0)
      rowOf[query] = row;
  for (int64_t column = 0; column < tiles.kv_rows; ++column)
    keyAt[column] = ofKeys.tokenAt(column);

  int64_t tilesPerRow = ceilDiv(tiles.kv_rows, tiles.block_n);
  auto classAt = [&](int64_t row, int64_t column) {
    return classes[row / tiles.block_m * tilesPerRow + column / tiles.block_n];
  };
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      cells[row * columns + column].pairs =
          std::min(cellRows, tiles.q_rows - row * cellRows) *
          std::min(cellColumns, tiles.kv_rows - column * cellColumns);

  PlacedCall onHost(job.inputs, PlacedCall::inPlace);
  std::vector<uint8_t> pairs;
  for (int64_t first = 0; first < queries; first += kRun) {
    int64_t end = std::min(first + kRun, queries), firstKey = keys, endKey = 0;
    auto forVisited = [&](auto visit) {
      for (int64_t query = first; query < end; ++query)
        for (int64_t left = 0; left < tiles.kv_rows; left += tiles.block_n)
          if (uint8_t kind = classAt(rowOf[query], left); kind != ATTNC_TILE_EMPTY)
            for (int64_t column = left; column < std::min(left + tiles.block_n, tiles.kv_rows);
                 ++column)
              visit(query, column, kind == ATTNC_TILE_PARTIAL);
    };
    forVisited([&](int64_t, int64_t column, bool isPartial) {
      if (isPartial && keyAt[column] >= 0) {
        firstKey = std::min(firstKey, keyAt[column]);
        endKey = std::max(endKey, keyAt[column] + 1);
      }
    });
    attnc_mask_window window{sizeof window, sequence, head, first, firstKey};
    window.rows = end - first;
    window.columns = endKey - firstKey;
    if (window.columns > 0) {
      pairs.resize(window.rows * window.columns);
      check(attnc_reference_mask(job.program.bundle(), &onHost.call, &window, pairs.data()));
    }
    forVisited([&](int64_t query, int64_t column, bool isPartial) {
      int64_t key = keyAt[column];
      int seen = !isPartial ? 1
                 : key < 0  ? 0
                            : pairs[(query - first) * window.columns + key - firstKey];
      Cell &cell = cells[rowOf[query] / cellRows * columns + column / cellColumns];
      cell.visible += seen;
      cell.touchesPartialTile |= isPartial;
      visible += seen;
    });
  }
}

} // namespace attnc::command

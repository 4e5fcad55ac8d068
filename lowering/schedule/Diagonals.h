// A score's load that depends on kv - q alone, evaluated once for each diagonal of a team's tile.
#ifndef ATTNC_LOWERING_SCHEDULE_DIAGONALS_H
#define ATTNC_LOWERING_SCHEDULE_DIAGONALS_H

#include "lowering/schedule/Program.h"

namespace attnc {

class Diagonals {
public:
  Diagonals(KernelBuilder &b, const Program &program, int64_t teams, int64_t rows, int64_t columns);

  /// Takes the positions of the tile's first pair.
  void fill(const Expr &team, const Site &site, const Expr &firstQuery, const Expr &firstKey) const;
  /// The row and the two parts of the column count within the tile.
  Expr read(const Expr &team, const Expr &row, const Expr &threadColumn, const Expr &step) const;

private:
  KernelBuilder &b;
  const Program &program;
  int64_t rows, columns, teamWords;
  Value memory;
};

} // namespace attnc

#endif

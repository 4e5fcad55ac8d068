#include "lowering/schedule/Diagonals.h"

namespace attnc {

constexpr int64_t kTeamThreads = tile::kWarpgroupWarps * tile::kWarpThreads;
/// A schedule has the named barriers below this for itself.
constexpr int64_t kFirstBarrier = 8;

Diagonals::Diagonals(KernelBuilder &b, const Program &program, int64_t teams, int64_t rows,
                     int64_t columns)
    : b(b), program(program), rows(rows), columns(columns),
      teamWords(llvm::divideCeilSigned(rows + columns - 1, kTeamThreads) * kTeamThreads) {
  if (program.diagonalLoad())
    memory = b.words("diagonals", teams * teamWords);
}

void Diagonals::fill(const Expr &team, const Site &site, const Expr &firstQuery,
                     const Expr &firstKey) const {
  // Each diagonal is evaluated where it enters the tile.
  Expr word = b.lanes(teamWords), offset = min(word - (rows - 1), columns - 1);
  Exprs values =
      map({clampPosition(firstQuery + max(-offset, 0)), clampPosition(firstKey + max(offset, 0))},
          [&](ArrayRef<Expr> v) {
            Inliner score(b, program, program.score, site,
                          {site.sequence.index, site.head, v[0], v[1]});
            return Exprs{score.value(program.diagonalLoad()).bitcast(b.getI32Type())};
          });
  b.meet(team + kFirstBarrier, tile::kWarpgroupWarps); // the previous tile's have been read
  b.write(values[0], memory, team * teamWords + word);
  b.meet(team + kFirstBarrier, tile::kWarpgroupWarps);
}

Expr Diagonals::read(const Expr &team, const Expr &row, const Expr &threadColumn,
                     const Expr &step) const {
  Expr first = team * teamWords + (rows - 1) + threadColumn - row;
  return b.read(memory, first + step).bitcast(b.getF32Type());
}

} // namespace attnc

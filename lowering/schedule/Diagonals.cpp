#include "lowering/schedule/Diagonals.h"

namespace attnc {

constexpr int64_t kTeamThreads = tile::kWarpgroupWarps * tile::kWarpThreads;

Diagonals::Diagonals(KernelBuilder &b, const Program &program, int64_t teams, int64_t rows,
                     int64_t columns)
    : b(b), program(program),
      teamWords(llvm::divideCeilSigned(rows + columns - 1, kTeamThreads) * kTeamThreads) {
  if (program.diagonalLoad())
    memory = b.words("diagonals", teams * teamWords);
}

Expr Diagonals::numberOf(const Pairs &pairs, const Pairs::Element &element, const Expr &first) {
  Expr ofThread =
      element.threadColumn + (pairs.rows.count() - 1) - (element.row - pairs.rows.first);
  return ofThread + first + element.site.columnStep;
}

std::pair<Expr, Expr> Diagonals::entryOf(const Pairs &pairs, const Expr &diagonal) {
  Expr offset = min(diagonal - (pairs.rows.count() - 1), pairs.columns - 1);
  return {clampPosition(pairs.rows.first + max(-offset, 0)), pairs.positionOf(max(offset, 0))};
}

void Diagonals::fill(const Pairs &pairs, const Site &site) const {
  Expr word = b.lanes(teamWords), team = pairs.rows.team;
  auto [row, column] = entryOf(pairs, word);
  Exprs values = map({row, column}, [&](ArrayRef<Expr> v) {
    Inliner score(b, program, program.score, site, site.pair(site.head, v[0], v[1]));
    return Exprs{score.value(program.diagonalLoad()).bitcast(b.getI32Type())};
  });
  b.meetTeam(team); // the previous tile's have been read
  b.write(values[0], memory, team * teamWords + word);
  b.meetTeam(team);
}

Expr Diagonals::read(const Pairs &pairs, const Pairs::Element &element) const {
  return b.read(memory, numberOf(pairs, element, pairs.rows.team * teamWords))
      .bitcast(b.getF32Type());
}

} // namespace attnc

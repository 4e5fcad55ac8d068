#include "lowering/schedule/program/Diagonals.h"

namespace attnc {

Diagonals::Diagonals(KernelBuilder &b, const Program &program, const TeamShape &shape)
    : b(b), program(program), teamWords(shape.evenly(shape.rows + shape.columns - 1)) {
  if (program.diagonalLoad())
    memory = b.words("diagonals", shape.teams * teamWords);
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

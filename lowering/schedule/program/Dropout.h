// Which weights dropout keeps. docs/training.md defines the generator.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_DROPOUT_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_DROPOUT_H

#include "lowering/schedule/program/Pairs.h"

namespace attnc {

/// Does nothing for a program without dropout.
class Dropout {
public:
  /// What a head of a sequence draws from.
  struct Stream {
    Expr key, salt;
  };
  /// It is slow to derive, so a main loop does that once for a work item. Null without dropout.
  static Stream streamOf(KernelBuilder &b, const Program &program, const Site &site);

  Dropout() = default;
  /// Draws a tile's bits, which needs no scores. The tile holds consecutive rows of one head.
  Dropout(const Program &program, const Pairs &pairs, const Stream &stream = {});

  /// The same with a factor of 0 or 1 for each pair, which takes a tile of registers. Bits are
  /// packed and tested by the integer units, which have half the rate of those that multiply.
  static Dropout asFactors(const Program &program, const Pairs &pairs, const Stream &stream);

  /// With zeros for what is dropped.
  Expr apply(const Expr &tile) const;
  /// Whether it keeps the pairs at these positions.
  static Expr keeps(KernelBuilder &b, const Site &site, const Expr &q, const Expr &kv);
  /// 1 / (1 - p), by which results are yet to be multiplied.
  static Expr factor(KernelBuilder &b, const Program &program);

private:
  Pairs pairs;
  Pairs::Bits kept;
  Expr factors;
};

/// For a loop that drops from a tile only once. It holds the draws and not their bits, which saves
/// packing and unpacking those, but works only where threads can share draws.
class QuickDropout {
public:
  QuickDropout() = default;
  QuickDropout(const Program &program, const Pairs &pairs, const Dropout::Stream &stream);

  Expr apply(const Expr &tile) const;
  /// Whether that is wrong for this tile. Null if it never is.
  Expr isWrong;
  /// This is always right, and belongs in a rare branch.
  Expr applyAnywhere(const Expr &tile) const;

private:
  const Program *program = nullptr;
  Pairs pairs;
  Dropout::Stream stream;
  /// Of each pair's draw. Without them, `drawn` serves.
  Exprs words;
  Dropout drawn;
};

} // namespace attnc

#endif

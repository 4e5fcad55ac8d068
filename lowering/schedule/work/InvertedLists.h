// The forward pass's plan where it goes by blocks of keys: for each block, the rows that list it.
//
// The queries of a sequence and a key head come in *chunks*. One block of threads sorts the entries
// of a chunk's lists by the block that they name, and records where each block's entries start. A
// *round* takes up to 32 chunks, whose partial results must fit the workspace together.
//
// InvertedLists.cpp lays them out and reads them, and InvertedListKernel.cpp writes them.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_INVERTEDLISTS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_INVERTEDLISTS_H

#include "lowering/schedule/work/ListRoute.h"
#include "lowering/schedule/work/QueryTiles.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

class InvertedLists {
public:
  /// A block is one or more *pieces* of `pieceKeys`. Each gives a row that lists it a partial
  /// result of `partialBytes`.
  InvertedLists(const Program &program, int64_t pieceKeys, int64_t partialBytes, Formulas &host);

  int64_t pieceKeys, pieces;
  /// 1 if a call's lists and keys are within the limits of this form.
  Host isPossible;
  /// The entries of one list, the queries of a chunk, and the rows that those are.
  Host length, queriesPerChunk, rowsPerChunk;
  Host chunks, chunksPerRound, rounds;
  /// These hold for every smaller call too: for all chunks, for their queries, and for a round.
  Host mostChunks, mostQueries, mostPartials;

  /// Its kernels are launched where this is taken, and do nothing unless it says so.
  ListSurvey survey;

  /// Takes its place in the plan.
  void reserve(const ListSurvey &deciding, Regions &memory);
  /// Adds what a plan must have been filled for.
  void describe(Variant &variant, Formulas &host) const;
  Kernel buildKernel(ModuleOp module, StringRef name, Formulas &host) const;
  /// `other`, except that calls that may have this form search the caller's own lists.
  BlockTable tableBeside(BlockTable other) const;

  struct Chunk {
    Expr sequence, kvHead, firstQuery;
    /// The pieces of its sequence's keys, or 0 if it has no queries.
    Expr keyTiles;
  };
  Expr firstChunkOfRound(KernelBuilder &b) const {
    return b.arg32(b.host[Quantity::Round] * chunksPerRound);
  }
  Chunk loadChunk(KernelBuilder &b, const Expr &chunk, const Expr &isReal) const;
  /// How many of a chunk's rows list earlier blocks, counted once for each of those.
  Expr rowsBefore(KernelBuilder &b, const Expr &chunk, const Expr &block, const Expr &isReal) const;
  Expr allRows(KernelBuilder &b, const Expr &chunk, const Expr &isReal) const {
    return rowsBefore(b, chunk, b.arg32(blocks), isReal);
  }

  /// A chunk's rows go query by query, and then head by head.
  struct Row {
    Expr query, head;
  };
  struct Entry : Row {
    /// Among the row's distinct blocks.
    Expr rank, isFull;
  };
  /// `position` is as in `rowsBefore`.
  Entry loadEntry(KernelBuilder &b, const Expr &chunk, const Expr &position,
                  const Expr &isReal) const;
  /// The partial results of a row.
  Expr loadCount(KernelBuilder &b, const Expr &chunk, const Row &row, const Expr &isReal) const;
  /// The number within its round of a row's partial result. `tile` counts the pieces of its blocks.
  Expr partialOf(KernelBuilder &b, const Expr &chunk, const Row &row, const Expr &tile) const;
  /// Through all chunks.
  Expr rowNumber(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                 const Expr &query) const;

private:
  friend class InvertedListWriter;
  /// A rank must fit a byte, and the counts of all blocks shared memory.
  static constexpr int64_t kLongestList = 255, kMostBlocks = 8192;
  enum Header : uint8_t { kSequence, kFirstQuery, kKeyTiles, kHeaderWords };

  const Program &program;
  QueryTiles queries;
  Host blocks;
  /// A query's lists for one key head, and the heads that share each.
  Host listsPerQuery, share;
  /// Of a chunk.
  Host lists, entries;
  /// Addresses, of each chunk's header; its blocks' starts; its sorted entries, each a list's
  /// number above a rank above whether the block is full; each list's count; and a byte with the
  /// rank of each of the caller's entries.
  Host headers, starts, sorted, counts, ranks;

  static Expr placeIn(KernelBuilder &b, const Host &array, const Host &each, int64_t bytes,
                      const Expr &chunk, const Expr &index) {
    return b.arg64(array) + chunk.i64() * b.arg64(each * bytes) + (index * bytes).i64();
  }
};

} // namespace attnc

#endif

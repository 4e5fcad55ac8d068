// Q, K and V as the reference sees them.
#ifndef ATTNC_SIMULATOR_OPERANDS_H
#define ATTNC_SIMULATOR_OPERANDS_H

#include "simulator/RowFunction.h"

namespace attnc::sim {

double dot(const float *x, const float *y, int64_t size);

/// A column of the ScaledRow at `row`, rounded to `dtype`.
float decodeScaled(const char *row, int64_t column, int32_t dtype);

/// A copy of a matrix as floats, which hold its elements exactly.
class Matrix {
public:
  /// `pageTable` is null unless the tensor is a paged cache.
  explicit Matrix(const Operand &tensor, const Operand *pageTable = nullptr,
                  const Operand &tail = {});

  /// Multiplies each row by its own scale in f32, and rounds the products to `dtype`.
  void scaleRows(const Operand &scales, int32_t dtype);
  /// Replaces the bytes of each ScaledRow of `cache` by its first `columns`, rounded to `dtype`.
  void decodeRows(const Operand &cache, int64_t columns, int32_t dtype);
  /// Copies a paged cache's keys into sequences. A page outside the cache gives NaN.
  void gather(const Call &call);
  /// Appends zeros to each row.
  void pad(int64_t columns);
  const float *row(int64_t b, int64_t h, int64_t row) const;
  MutableArrayRef<float> changeRow(int64_t b, int64_t h, int64_t row) {
    return {&elements[indexOf(b, h, row) * sizes[3]], static_cast<size_t>(sizes[3])};
  }
  int64_t indexOf(int64_t b, int64_t h, int64_t row) const {
    return (std::min(b, sizes[0] - 1) * sizes[1] + h) * sizes[2] + row;
  }
  /// Whether each of its rows has the bits of the first columns of `whole`.
  bool starts(const Matrix &whole) const;
  int64_t columns() const { return sizes[3]; }
  int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }

private:
  std::array<int64_t, 4> sizes;
  const Operand *pageTable;
  std::vector<float> elements;

  int64_t pageOf(int64_t b, int64_t row) const;
};

class Matrices {
public:
  /// Rows with scales of their own are rounded to `dtype`.
  Matrices(const Problem &problem, const Call &call, int32_t dtype);

  Matrix queries, keys, values;

  const float *ofQuery(const Matrix &matrix, const Row &row) const {
    return matrix.row(row.sequence.index, row.head, row.sequence.q.start + row.query);
  }
  const float *ofKey(const Matrix &matrix, const Row &row, int64_t i) const {
    return matrix.row(row.sequence.index, row.head / group, row.sequence.kv.start + row.keys[i]);
  }
  /// Of the query with each of its keys.
  std::vector<double> products(const Row &row) const;
  /// What the row's values are yet to be multiplied by.
  double valueScale(const Row &row) const {
    return scaleOf(Role::VScale, row.sequence, row.head / group);
  }

  float scaleOf(Role role, const Sequence &sequence, int64_t head) const;

  int64_t group;
  /// If quantised: each query's product with the mean that its keys have lost, and for E4M3 the
  /// size of each key's values.
  std::vector<double> meanTerms;
  std::vector<float> valueSizes;

private:
  const Call &call;
  bool hasTokenScales;
};

} // namespace attnc::sim

#endif

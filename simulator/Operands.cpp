#include "simulator/Operands.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/ScaledRow.h"

#include <numeric>

namespace attnc::sim {

double dot(const float *x, const float *y, int64_t size) {
  // Head sizes are multiples of 8, and separate sums can be computed side by side.
  std::array<double, 8> sums{};
  for (int64_t i = 0; i < size; i += 8)
    for (int64_t lane = 0; lane < 8; ++lane)
      sums[lane] += double{x[i + lane]} * y[i + lane];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

float decodeScaled(const char *row, int64_t column, int32_t dtype) {
  if (column >= ScaledRow::kValues)
    return static_cast<float>(loadFloat(dtype, row + ScaledRow::tailAt(column)));
  auto value = static_cast<float>(loadFloat(ATTNC_E4M3, row + column));
  return static_cast<float>(
      roundTo(dtype, value * loadAs<float>(row + ScaledRow::scaleAt(column))));
}

Matrix::Matrix(const Operand &tensor, const Operand *pageTable, const Operand &tail)
    : sizes(tensor.sizes), pageTable(pageTable) {
  int64_t own = sizes[3];
  sizes[3] += tail.given ? tail.sizes[3] : 0;
  elements.reserve(rows() * sizes[3]);
  for (int64_t b = 0; b < sizes[0]; ++b)
    for (int64_t h = 0; h < sizes[1]; ++h)
      for (int64_t row = 0; row < sizes[2]; ++row)
        for (int64_t i = 0; i < sizes[3]; ++i)
          elements.push_back(static_cast<float>(loadFloat(
              tensor.dtype,
              pointerTo(i < own ? tensor.at(b, h, row, i) : tail.at(b, h, row, i - own)))));
}

void Matrix::scaleRows(const Operand &scales, int32_t dtype) {
  for (int64_t b = 0; b < sizes[0]; ++b)
    for (int64_t h = 0; h < sizes[1]; ++h)
      for (int64_t row = 0; row < sizes[2]; ++row)
        for (float &x : changeRow(b, h, row))
          x = static_cast<float>(
              roundTo(dtype, x * loadAs<float>(pointerTo(scales.at(b, h, row)))));
}

bool Matrix::starts(const Matrix &whole) const {
  return llvm::all_of(llvm::seq(rows()), [&](int64_t row) {
    return std::memcmp(&elements[row * columns()], &whole.elements[row * whole.columns()],
                       columns() * sizeof(float)) == 0;
  });
}

void Matrix::decodeRows(const Operand &cache, int64_t columns, int32_t dtype) {
  sizes[3] = columns;
  elements.clear();
  for (int64_t b = 0; b < sizes[0]; ++b)
    for (int64_t h = 0; h < sizes[1]; ++h)
      for (int64_t row = 0; row < sizes[2]; ++row)
        for (int64_t i = 0; i < columns; ++i)
          elements.push_back(decodeScaled(pointerTo(cache.at(b, h, row)), i, dtype));
}

void Matrix::gather(const Call &call) {
  int64_t batch = call[Quantity::Batch], longest = 0;
  std::vector<int64_t> lengths;
  for (int64_t b = 0; b < batch; ++b)
    longest = std::max(longest, lengths.emplace_back(Sequence(call, b).kv.length));
  std::vector<float> gathered(batch * sizes[1] * longest * sizes[3], NAN);
  for (int64_t b = 0; b < batch; ++b)
    for (int64_t h = 0; h < sizes[1]; ++h)
      for (int64_t key = 0; key < lengths[b]; ++key)
        if (int64_t page = pageOf(b, key); page >= 0 && page < sizes[0])
          std::copy_n(row(b, h, key), sizes[3],
                      &gathered[((b * sizes[1] + h) * longest + key) * sizes[3]]);
  elements = std::move(gathered);
  sizes = {batch, sizes[1], longest, sizes[3]};
  pageTable = nullptr;
}

int64_t Matrix::pageOf(int64_t b, int64_t row) const {
  return loadAs<int32_t>(pointerTo(pageTable->at(b, row / sizes[2])));
}

void Matrix::pad(int64_t columns) {
  std::vector<float> padded(rows() * columns);
  for (int64_t row = 0; row < rows(); ++row)
    std::copy_n(&elements[row * sizes[3]], sizes[3], &padded[row * columns]);
  elements = std::move(padded);
  sizes[3] = columns;
}

const float *Matrix::row(int64_t b, int64_t h, int64_t row) const {
  if (pageTable) {
    int64_t page = pageOf(b, row);
    require(page >= 0 && page < sizes[0], "page_table puts key ", row, " of sequence ", b,
            " in page ", page, ", outside the cache");
    b = page;
    row %= sizes[2];
  }
  return &elements[indexOf(b, h, row) * sizes[3]];
}

Matrices::Matrices(const Problem &problem, const Call &call, int32_t dtype)
    : queries(call[Role::Q], nullptr, call[Role::QTail]),
      keys(call[Role::K], problem.paged ? &call[Role::PageTable] : nullptr),
      values(call[Role::V], problem.paged ? &call[Role::PageTable] : nullptr),
      group(call[Quantity::Heads] / std::max<int64_t>(call[Quantity::KvHeads], 1)), call(call),
      hasTokenScales(problem.tokenScales) {
  if (hasTokenScales) {
    keys.scaleRows(call[Role::KScale], dtype);
    values.scaleRows(call[Role::VScale], dtype);
  }
  if (problem.scaledRows) {
    require(values.starts(keys), "with rows that hold their scales, v must be k's first 512 bytes");
    keys.decodeRows(call[Role::K], problem.headDim, problem.dtype);
    values.decodeRows(call[Role::K], problem.vHeadDim, problem.dtype);
  }
}

float Matrices::scaleOf(Role role, const Sequence &sequence, int64_t head) const {
  if (hasTokenScales && role != Role::QScale)
    return 1;
  const Operand &scale = call[role];
  if (scale.address)
    return loadAs<float>(pointerTo(scale.at(sequence.index, head)));
  return scale.given ? std::bit_cast<float>(static_cast<int32_t>(scale.number)) : 1;
}

std::vector<double> Matrices::products(const Row &row) const {
  const Sequence &sequence = row.sequence;
  double factor = 1, term = 0;
  if (meanTerms.empty())
    factor = double{scaleOf(Role::QScale, sequence, row.head)} *
             scaleOf(Role::KScale, sequence, row.head / group);
  else
    term = meanTerms[queries.indexOf(sequence.index, row.head, sequence.q.start + row.query)];
  std::vector<double> all(row.keys.size());
  for (int64_t i = 0; i < std::ssize(all); ++i)
    all[i] = dot(ofQuery(queries, row), ofKey(keys, row, i), keys.columns()) * factor + term;
  return all;
}

} // namespace attnc::sim

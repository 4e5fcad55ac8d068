// A caller's attnc_call, checked against a program and put in one form.
#ifndef ATTNC_RUNTIME_CALL_H
#define ATTNC_RUNTIME_CALL_H

#include "runtime/Bundle.h"

#include <algorithm>
#include <optional>

namespace attnc {

/// Lengths and positions stay below this.
constexpr int64_t kLengthLimit = int64_t{1} << 30;

/// A tensor or a number. Dimensions past the rank have size 1.
struct Operand {
  const char *name = "";
  bool given = false;
  int32_t dtype = 0;
  /// A float's bits.
  int64_t number = 0;
  /// 0 for a number.
  int64_t address = 0;
  std::array<int64_t, 4> sizes{};
  /// In bytes, and 0 along a size of 1.
  std::array<int64_t, 4> strides{};
  bool isWritten = false;

  int64_t field(int64_t index) const;
  bool isEmpty() const { return std::ranges::find(sizes, 0) != sizes.end(); }
  int64_t at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return address + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
};

struct Call {
  /// How much of the call must be there.
  enum class Purpose : uint8_t { PlanSize, Sizes, Plan, Reference, Launch };

  /// Throws an Error that names the argument at fault.
  Call(const Bundle &bundle, const attnc_call *call, Purpose purpose,
       Direction direction = Direction::Forward);

  std::array<int64_t, static_cast<size_t>(Quantity::Count)> quantities{};
  std::array<Operand, static_cast<size_t>(Role::Count)> roles;
  std::vector<Operand> parameters, gradients;
  double scale = 0, dropout = 0;
  std::optional<attnc_plan> plan;
  /// What the caller gave; a launch narrows these to what it uses.
  int64_t workspaceBytes = 0, planBytes = 0;
  void *stream = nullptr;

  int64_t &operator[](Quantity which) { return quantities[static_cast<size_t>(which)]; }
  int64_t operator[](Quantity which) const { return quantities[static_cast<size_t>(which)]; }
  Operand &operator[](Role which) { return roles[static_cast<size_t>(which)]; }
  const Operand &operator[](Role which) const { return roles[static_cast<size_t>(which)]; }

  std::vector<int64_t> evaluate(const std::vector<Formula> &formulas) const;
};

/// A packed sequence's rows, clamped as kernels clamp them.
struct RowSpan {
  int64_t start, length;

  static RowSpan between(int64_t first, int64_t next, int64_t total, int64_t longest) {
    int64_t start = std::clamp<int64_t>(first, 0, total);
    return {start, std::min(std::clamp(next, start, total) - start, longest)};
  }
};

} // namespace attnc

#endif

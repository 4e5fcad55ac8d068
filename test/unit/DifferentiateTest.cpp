// Holds attn-differentiate to finite differences of the function that it was given.
#include "lowering/Compile.h"
#include "simulator/ScalarOps.h"

#include <gtest/gtest.h>

#include <random>

namespace attnc::test {
namespace {

/// A score of `s` and of a learned scalar `t`, evaluated in fp64.
class Score {
public:
  explicit Score(const std::string &expression) {
    Bundle bundle{.source = "t: f32\ndef score(s, b, h, q, kv): return " + expression,
                  .problem = {.headDim = 64, .vHeadDim = 64, .backward = true},
                  .parameters = {{.name = "t", .learned = true}}};
    program = parseForReference(*context, bundle, true);
  }

  struct Values {
    double logit, byS, byT = 0;
  };

  Values at(double s, double t) {
    Block &body = *findOp<attn::ScoreOp>(*program).getBody();
    DenseMap<Value, sim::Array> values;
    values[body.getArgument(attn::kScore)].set(sim::cellOf(s));
    for (Operation &op : body.without_terminator()) {
      sim::Array result;
      if (isa<attn::ReadOp>(op))
        result.set(sim::cellOf(t));
      else
        sim::scalarOp(&op, true)(
            result, llvm::map_to_vector(op.getOperands(), [&](Value v) { return &values.at(v); }));
      values[op.getResult(0)] = result;
    }
    auto result = [&](size_t index) {
      return sim::real(values[body.back().getOperand(index)].scalar());
    };
    Values found{result(attn::kLogit), result(attn::kSlope)};
    for (Operation &op : body)
      if (std::optional<uint64_t> index = attn::slopeOf(&op))
        found.byT += result(*index);
    return found;
  }

private:
  std::unique_ptr<MLIRContext> context = makeContext();
  OwningOpRef<ModuleOp> program;
};

class EveryOp : public testing::TestWithParam<const char *> {};

INSTANTIATE_TEST_SUITE_P(
    Differentiate, EveryOp,
    testing::Values(
        "s", "t", "1.5", "s + t", "s - t", "-s * t", "s / t", "s / 3 + 3 / t", "s // t", "s % t",
        "s ** 2", "abs(s) ** t", "s ** 3.0", "2 ** (s * t)", "abs(s - t)", "min(s, t)", "max(s, t)",
        "min(s, 0.5) * max(t, 0.5)", "clamp(s, -t * t, t * t)", "s if s > t else t * t",
        "where(s > 0, log(s), sqrt(-s))", "sqrt(max(s, 0))", "floor(s) * t + int(t) * s",
        "sqrt(s * s + t * t)", "exp(s * t)", "exp2(s - t)", "log(abs(s * t))", "log2(abs(s / t))",
        "30 * tanh(s / 30)", "t * tanh(s / t)", "sigmoid(s * t)", "erf(s - t)", "erfc(s * t)",
        "expm1(s * t)", "log1p(abs(s * t))", "f64(s) * sin(f64(t) / 3)", "sin(s * t)", "cos(s + t)",
        "sum(s * t ** i for i in range(4))", "asin(s * t / 5)", "acos(s * t / 5)", "atan(s * t)",
        "atan2(s, t)", "relu(s * t)", "silu(s * t)", "softplus(s * t)", "logsigmoid(s - t)",
        "rsqrt(s * s + t * t)", "pow(abs(s), t)", "round(s) * t + ceil(t) * s",
        "(sqrt(s) if s > 0 else 0) + (s if t > 0 else log(-t) * s)"));

TEST_P(EveryOp, AgreesWithFiniteDifferences) {
  constexpr double kStep = 1e-7;
  Score score(GetParam());
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> draw(-2, 2);
  for (int round = 0; round < 40; ++round) {
    double s = draw(random), t = draw(random);
    auto expectSlope = [&](double slope, double ds, double dt) {
      double measured =
          (score.at(s + ds, t + dt).logit - score.at(s - ds, t - dt).logit) / (2 * kStep);
      EXPECT_NEAR(slope, measured, 1e-5 * std::max(1.0, std::abs(measured)))
          << "at " << s << ", " << t;
    };
    expectSlope(score.at(s, t).byS, kStep, 0);
    expectSlope(score.at(s, t).byT, 0, kStep);
  }
}

TEST(Differentiate, TakesOneSideOfACorner) {
  EXPECT_EQ(Score("abs(s)").at(0, 0).byS, 0);
  EXPECT_EQ(Score("clamp(s, 0, 1)").at(0, 0).byS, 1);
  EXPECT_EQ(Score("max(s, t)").at(1, 1).byS, 1);
  EXPECT_EQ(Score("max(s, t)").at(1, 1).byT, 0);
  EXPECT_EQ(Score("s ** t").at(0, 0).byS, 0);
  EXPECT_EQ(Score("s ** t").at(0, 2).byT, 0);
}

} // namespace
} // namespace attnc::test

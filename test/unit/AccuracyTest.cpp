#include "simulator/Accuracy.h"

#include <gtest/gtest.h>

namespace attnc::sim {
namespace {

Accuracy judged(double first, double rest, double truth = 1) {
  Accuracy accuracy;
  accuracy.add(first, truth + 0.01, truth);
  for (int i = 1; i < 1000; ++i)
    accuracy.add(rest, 1.001, 1);
  return accuracy;
}

TEST(Accuracy, LimitsTheLargestAndTheMeanError) {
  EXPECT_TRUE(judged(1.02, 1.0014).passes());
  EXPECT_FALSE(judged(1.021, 1).passes());
  EXPECT_FALSE(judged(1, 1.0016).passes());
  EXPECT_FALSE(judged(std::nan(""), 1).passes());
  EXPECT_TRUE(judged(-HUGE_VAL, 1, -HUGE_VAL).passes());
  EXPECT_FALSE(judged(0, 1, -HUGE_VAL).passes());
}

TEST(Errors, GiveEachMeasureAndTheWorstPlace) {
  Errors errors;
  errors.add(3, 4, {0, 1});
  errors.add(0, -3, {0, 2});
  EXPECT_DOUBLE_EQ(errors.relativeL1(), 4.0 / 7);
  EXPECT_DOUBLE_EQ(errors.rmse(), std::sqrt(5));
  EXPECT_DOUBLE_EQ(errors.cosine(), 0.8);
  EXPECT_EQ(errors.worst.index[1], 2);
}

} // namespace
} // namespace attnc::sim

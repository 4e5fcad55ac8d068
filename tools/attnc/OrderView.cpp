#include "tools/attnc/OrderView.h"

#include "runtime/Error.h"

#include <map>

namespace attnc::command {

TokenLayout layoutOf(const attnc_tile_report &report, int64_t length, int64_t first) {
  TokenOrder order{.start = {report.grid_start}};
  for (int32_t axis = 0; axis < report.grid_rank; ++axis)
    order.axes.push_back({{report.grid[axis]}, report.brick[axis]});
  return {order, length, [](const TokenOrder::Count &count) { return count.factor; }, first};
}

std::string drawBricks(const TokenLayout &layout) {
  constexpr int64_t kLines = 16, kCharacters = 64, kLetters = 26;
  // A line is the fewest inner axes that show a brick's width.
  int64_t width = 1;
  for (size_t axis = layout.sizes.size(); axis-- > 1;) {
    width *= layout.sizes[axis];
    if (layout.brick[axis] > 1)
      break;
  }
  int64_t lines = std::min(layout.sizes[0] * layout.frame / width, kLines);
  std::vector<int64_t> bricks(lines * width);
  for (int64_t row = 0; row < layout.rows(); ++row)
    if (int64_t place = layout.tokenAt(row) - layout.start; place >= 0 && place < lines * width)
      bricks[place] = row / TokenOrder::kBrickRows;

  std::string text = "\n";
  std::map<int64_t, int64_t> letters;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t column = 0; column < std::min(width, kCharacters); ++column) {
      auto entry = letters.emplace(bricks[line * width + column], letters.size()).first;
      text += static_cast<char>('a' + entry->second % kLetters);
    }
    text += width > kCharacters ? "…\n" : "\n";
  }
  return concat(text, "\nthe grid's first tokens, ", withCommas(width),
                " to a line; a letter is a brick, and the picture below goes brick by brick\n");
}

} // namespace attnc::command

// A block's walk down the rows of one group, with the next rows already on their way from memory:
// into registers if the tile has room for them, otherwise into L2. Looking further ahead is slower.
#include "backward_row.cuh"

// Calls visit(row, held, parameters) for deals `walker`, `walker + args.walkers` and so on.
// It makes the kernel's first global accesses, so it also waits for the previous kernel.
template <class T, class Visit>
DEVICE void walk_rows(const Args& args, const T& tile, u32 walker, u32 group, Visit visit) {
  const Index step = args.walkers, deals = (Index(args.rows) + T::kRows - 1) / T::kRows;
  Row next_row(args, tile.row_in(walker), group);
  BackwardRow<T> held, next;
  let_next_kernel_start();
  if (kEarlyBlocks > 0) next.prefetch(args, tile, next_row);
  wait_for_previous_kernel();

  if (kPrefetchToRegisters) next.load(args, tile, next_row);
  next.statistics = read_statistics(args, next_row);
  Parameters<T> parameters;
  parameters.load(args, tile, Row(args, 0, group));

  for (Index deal = walker; deal < deals; deal += step) {
    const Row row = next_row.within_grid<T>();
    next_row = Row(args, tile.row_in(deal + step), group);
    if constexpr (kPrefetchToRegisters) {
      held = next;
      next.load(args, tile, next_row);
    } else {
      held.statistics = next.statistics;
      held.load(args, tile, row);
      next.prefetch(args, tile, next_row);
    }
    next.statistics = read_statistics(args, next_row);
    parameters.stay_packed(args);
    visit(row, held, parameters);
  }
}

// A block's walk down the rows, with the next rows already on their way from memory: into registers
// if the tile has room for them, otherwise into L2. Only a tile that holds too little looks further.
#include "norm/backward_row.cuh"

// A walker takes deals `walker`, `walker + args.walkers` and so on. They are deals of one group's rows;
// or with kOwnsGroups deals of groups, where each row of the tile takes all of its group's rows in turn.
template <class T> struct Step {
  // `at` counts deals; but rows where they are prefetched into registers, since a count of deals then spills.
  static constexpr Index kDeal = kPrefetchToRegisters ? T::kRows : 1, kRowsEach = T::kRows / kDeal;
  Index at, turn;

  DEVICE bool has_rows(const Args& args) const {
    return at < (Index(kOwnsGroups ? args.groups : args.rows) + kRowsEach - 1) / kRowsEach;
  }
  DEVICE Step next(const Args& args) const {
    if (kOwnsGroups && turn + 1 < Index(args.rows)) return {at, turn + 1};
    return {at + Index(args.walkers) * kDeal, 0};
  }
  // This thread's row, or with kOwnsGroups its group.
  DEVICE Index dealt(const T& tile) const { return at * kRowsEach + tile.row; }
  DEVICE Row row(const Args& args, const T& tile, u32 group) const {
    return kOwnsGroups ? Row(args, turn, dealt(tile)) : Row(args, dealt(tile), group);
  }
};

// Calls visit(row, held, parameters) for each row, and stores what that adds to `gradients`.
// It makes the kernel's first global accesses, so it also waits for the previous kernel.
template <class T, class Visit>
DEVICE void walk_rows(const Args& args, const T& tile, Share share, ParameterGradients<T>& gradients, Visit visit) {
  // Loads share a few counters. Where a row ends inside a team's last warp, and the statistics come last, the compiler
  // has this row wait on the next one's counter: width 2880 then takes 83 microseconds, and 2560 takes 70 (H100).
  constexpr bool kStatisticsLead = kPrefetchToRegisters && T::kWarps > 1 && T::kCluster == 1 && T::kIsPadded;
  Step<T> step{share.walker * Step<T>::kDeal, 0};
  Row next_row = step.row(args, tile, share.group);
  BackwardRow<T> held, next;
  let_next_kernel_start();
  if (kEarlyBlocks > 0) next.prefetch(args, tile, next_row);
  wait_for_previous_kernel();

  if (kPrefetchToRegisters) next.load(args, tile, next_row);
  next.statistics = read_statistics(args, next_row);
  Parameters<T> parameters;
  if constexpr (!kOwnsGroups && !kVariesWithinGroups) parameters.load(args, tile, Row(args, 0, share.group));

  for (; step.has_rows(args); step = step.next(args)) {
    const Row row = next_row.within_grid<T>();
    const bool ends_group = kOwnsGroups && step.next(args).turn == 0;
    next_row = step.next(args).row(args, tile, share.group);
    if (kVariesWithinGroups || (kOwnsGroups && step.turn == 0)) parameters.load(args, tile, row);
    if constexpr (kPrefetchToRegisters) {
      held = next;
      held.load_rotation(args, tile, row);
      if constexpr (kStatisticsLead) next.statistics = read_statistics(args, next_row);
      next.load(args, tile, next_row);
      if (kLooksAhead) next.prefetch(args, tile, step.next(args).next(args).row(args, tile, share.group));
    } else {
      held.statistics = next.statistics;
      held.load(args, tile, row);
      held.load_rotation(args, tile, row);
      next.prefetch(args, tile, next_row);
    }
    if (ends_group) parameters.prefetch(args, tile, next_row);
    if constexpr (!kStatisticsLead) next.statistics = read_statistics(args, next_row);
    parameters.stay_packed(args);
    held.prepare(args, tile, parameters);
    held.store_dgate(args, tile, row);
    visit(row, held, parameters);
    if (ends_group) gradients.end_group(args, tile, row.live, step.dealt(tile));
  }
  gradients.store(args, tile, share.walker, share.group);
}

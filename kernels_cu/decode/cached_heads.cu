// One new token's heads, between their projection and attention:
//   y                  = rotate(norm(queries))
//   key_cache[place]   = rotate(norm(keys))
//   value_cache[place] = values
// The norm and the rotation have every option that they have in fused_forward.cu. A row is one head of one of the
// args.rows samples, and a block takes RowTile::kRows rows of one of the three.
#include "norm/forward_row.cuh"

// CachePlace's strides are the bytes from one place of a cache to the next, and the number of places.
DEVICE i64 place_step(const Args& args) { return args.strides[CachePlace::kSlot][0]; }
DEVICE u64 place_count(const Args& args) { return args.strides[CachePlace::kSlot][1]; }

// Gives Op the address and the strides of Other.
template <class Op, class Other> DEVICE void stand_in(Args& own, const Args& args) {
  if constexpr (Op::kPresent) {
    own.addresses[Op::kSlot] = args.addresses[Other::kSlot];
    UNROLL for (int d = 0; d < kRowDims + kColDims; d++) own.strides[Op::kSlot][d] = args.strides[Other::kSlot][d];
  }
}

KERNEL(cached_heads, RowTile::kThreads, 1) {
  const auto blocks_for = [&](u32 heads) { return (u32(args.rows) * heads + RowTile::kRows - 1) / RowTile::kRows; };
  const u32 first_of_keys = blocks_for(kQueryHeads), first_of_values = first_of_keys + blocks_for(kKeyHeads);
  const bool has_queries = block_index() < first_of_keys, has_values = block_index() >= first_of_values;

  // The arguments of a norm of this block's kind of head alone.
  Args own = args;
  own.row_shape[1] = has_queries ? kQueryHeads : kKeyHeads;
  own.rows = args.rows * own.row_shape[1];
  if (has_values) {
    stand_in<X, NewValues>(own, args);
    stand_in<Y, ValueCache>(own, args);
  } else if (!has_queries) {
    stand_in<X, NewKeys>(own, args);
    stand_in<Weight, KeyWeight>(own, args);
    stand_in<Bias, KeyBias>(own, args);
    stand_in<Y, KeyCache>(own, args);
  }

  const RowTile tile(own);
  Row row(own, tile.row_in(block_index() - (has_queries ? 0 : has_values ? first_of_values : first_of_keys)));
  SpanReducer<RowTile, 1> reduce(tile);
  let_next_kernel_start();
  Fragment<Weight, RowTile>::prefetch(own, tile, of_parameters(own, row));
  wait_for_previous_kernel();

  u32 place_words[2];
  load_global<8>(place_words, args.addresses[CachePlace::kSlot]);
  const auto move_to_place = [&] {
    const u64 place = place_words[0] | u64(place_words[1]) << 32;
    own.addresses[Y::kSlot] += has_queries ? 0 : place * place_step(args);
    row.live &= has_queries || place < place_count(args);
  };

  if (has_values) {
    Fragment<X, RowTile> values;
    values.load(own, tile, row);
    move_to_place();
    UNROLL for (int k = 0; k < RowTile::kVectors; k++)
      Fragment<X, RowTile>::store(own, tile, row.address<Y>(own), row.live, k, values.packets[k]);
    return;
  }
  ForwardInput<RowTile> input(own, tile, row);
  Parameters<RowTile> parameters;
  parameters.load(own, tile, row);
  input.load_rotation(own, row);
  input.combine(own, row);
  const Statistics statistics = statistics_of(own, input, reduce);
  move_to_place();
  UNROLL for (int k = 0; k < RowTile::kVectors; k++)
    if (!tile.is_idle(k)) store<Y>(own, tile, row, k, input.y(own, parameters, statistics, k));
}

// One span of one row going backward, held in registers. dnorm is dy, taken back through whatever
// follows the norm. With g = dnorm * weight:
//   dx = rstd * (g - xhat * mean(g * xhat) - mean(g)), the last term only for a centred norm
//   dweight = sum of dnorm * xhat, and dbias = sum of dnorm, down the rows
#include "tile/column_sums.cuh"
#include "norm/rotation.cuh"

constexpr int kRowSums = 1 + kCentered;
using GradientSums = Vector<Acc, kRowSums>;  // of g * xhat, and of g

template <class T> struct ParameterGradients {
  ColumnSums<Dweight, T> dweight;
  ColumnSums<Dbias, T> dbias;
  ColumnSums<Dgain, T> dgain;
  ColumnSums<Dshift, T> dshift;
  ColumnSums<DxScale, T> dx_scale;

  template <class F> DEVICE void for_each_sum(F use) {
    use(dweight);
    use(dbias);
    use(dgain);
    use(dshift);
    use(dx_scale);
  }

  // With kOwnsGroups, a gradient that has a row for each group is stored at the end of each. The others wait.
  DEVICE void end_group(const Args& args, const T& tile, bool live, i64 group) {
    for_each_sum([&](auto& sums) {
      if (sums.kPerGroup) sums.store_own(args, tile, live, group);
    });
  }

  DEVICE void store(const Args& args, const T& tile, i64 walker, i64 group) {
    const i64 row = kOwnsGroups ? walker : walker * args.groups + group;
    bool follows_another = false;
    for_each_sum([&](auto& sums) {
      if (!sums.kPresent || (kOwnsGroups && sums.kPerGroup)) return;
      sums.store(args, tile, row, follows_another);
      follows_another = true;
    });
  }
};

DEVICE Statistics read_statistics(const Args& args, const Row& row) {
  return {row.read<Mean>(args), row.read<Rstd>(args)};
}

template <class T> class BackwardRow {
 public:
  using Values = typename T::Values;

  Statistics statistics;

  template <class F> DEVICE void for_each_fragment(F use) {
    use(x);
    use(dy);
    use(dy1), use(dy2), use(dy3), use(dy4), use(dy5);
    use(gate);
    use(dtotal);
    use(branch);
  }
  DEVICE void load(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) { fragment.load(args, tile, row); });
  }
  // Apart from load(), since a cache serves these: holding them a row ahead would waste registers.
  DEVICE void load_rotation(const Args& args, const T& tile, const Row& row) {
    if constexpr (kRotates) rotation.load(args, tile, row);
    if constexpr (Rotation<T>::kReloads) load_partners(partner_dy, args, tile, row);
    if constexpr (kRotatesFirst && Rotation<T>::kReloads) {
      own_tables.template load<false, false>(args, tile, row);
      partners_tables.template load<true, true>(args, tile, row);
      load_partners(partner_x, args, tile, row);
      load_partners(partner_parameters.weight, args, tile, of_parameters(args, row));
    }
  }
  DEVICE void prefetch(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) { fragment.prefetch(args, tile, row); });
  }
  DEVICE void stay_packed(const Args& args) {
    for_each_fragment([&](auto& fragment) { fragment.stay_packed(args); });
  }

  // Follows the loads, and precedes all below. Where dnorm or a rotated x is much work, it is found once and held.
  DEVICE void prepare(const Args& args, const T& tile, const Parameters<T>& parameters) {
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      if constexpr (kRotatesFirst) {
        held[k] = (Rotation<T>::kReloads ? own_tables : rotation).of_input(tile, k, x, partner_x);
      } else if constexpr (kRotates) {
        held[k] = rotation.backward(tile, k, [&](int j) { return dy_sum(j); }, [&] { return partner_dy.values(k); });
      } else if constexpr (kActivates) {
        const Values norm = parameters.apply(args, k, padded_xhat(args, tile, parameters, k));
        held[k] = dy_sum(k) * Gating<Values, kPostActivation>(norm).slope;
      } else if constexpr (kGateAfter) {  // dgate needs no sum along the row, and shares the sigmoid
        const Gating<Values> gating(gate.values(k));
        const Values norm = parameters.apply(args, k, xhat(args, parameters, k));
        held[k] = dy_sum(k) * gating.value;
        dgate.packets[k] = dgate.packets[k].pack(dy_sum(k) * norm * gating.slope);
      }
    }
  }

  // Of a gate after the norm. It is known before the row's sums are, and then takes no registers while they are taken.
  DEVICE void store_dgate(const Args& args, const T& tile, const Row& row) const {
    if constexpr (kGateAfter)
      UNROLL for (int k = 0; k < T::kVectors; k++)
        if (!tile.is_idle(k)) dgate.store(args, tile, row.address<Dgate>(args), row.live, k, dgate.packets[k]);
  }

  DEVICE GradientSums sums(const Args& args, const T& tile, const Parameters<T>& parameters, int k) const {
    if constexpr (kSkipsNorm) return GradientSums(0);
    const Values g = parameters.scaled(args, k, dnorm(parameters, k)), normalised = padded_xhat(args, tile, parameters, k);
    return GradientSums::each([&](int i) { return dot(g, i == 0 ? normalised : Values(1)); });
  }

  // Loads a row and its parameters, and sums over the span.
  DEVICE GradientSums load_and_sum(const Args& args, const T& tile, const Row& row, Parameters<T>& parameters) {
    load(args, tile, row);
    statistics = read_statistics(args, row);
    parameters.load(args, tile, row);
    load_rotation(args, tile, row);
    prepare(args, tile, parameters);
    GradientSums parts[T::kVectors];
    UNROLL for (int k = 0; k < T::kVectors; k++) parts[k] = sums(args, tile, parameters, k);
    return SpanReducer<T, kRowSums>(tile)(parts);
  }

  DEVICE void add_to(ParameterGradients<T>& gradients, const Args& args, const Parameters<T>& parameters, int k) const {
    if constexpr (Dy::kPresent) {
      gradients.dweight.add_product(k, dnorm(parameters, k), rounded_xhat(args, xhat(args, parameters, k)));
      gradients.dbias.add(k, dnorm(parameters, k));
      gradients.dgain.add_product(k, dy_sum(k), parameters.apply(args, k, xhat(args, parameters, k)));
      gradients.dshift.add(k, dy_sum(k));
    }
  }

  // Stores vector k of dx and dresidual, and of the dgate of a gate before the norm, given the sums over the whole
  // row. Only now is dx_scale known.
  DEVICE void store(const Args& args, const T& tile, const Row& row, const Parameters<T>& parameters,
                    const GradientSums& sums, ParameterGradients<T>& gradients, int k) const {
    // A clamped row's rstd is a constant, so no gradient comes by way of it.
    const GradientSums means = is_clamped(args, statistics.rstd) ? GradientSums(0) : sums * args.inverse_cols;
    const auto through_norm = [&](const Values& normalised, const Values& g) {
      if constexpr (kSkipsNorm) return g;
      else return centred(multiply_add(normalised, multiply(means.at[0], Acc(-1)), g), means.at[kRowSums - 1]);
    };
    const auto own = [&](int j) {
      return through_norm(xhat(args, parameters, j), parameters.scaled(args, j, dnorm(parameters, j)));
    };
    Values dx = own(k);
    if constexpr (kRotatesFirst)
      dx = rotation.backward(tile, k, own, [&] {
        const Values rotated = partners_tables.of_input(tile, k, partner_x, x, -1);
        return through_norm(centred(rotated, statistics.mean) * statistics.rstd, partner_parameters.scaled(args, k, partner_dy.values(k)));
      });
    if constexpr (!Dy::kPresent) dx = dtotal.values(k);
    else if constexpr (Dtotal::kPresent) dx = multiply_add(dx, statistics.rstd, dtotal.values(k));
    else dx = dx * statistics.rstd;

    if constexpr (kGateBefore) {
      const Gating<Values> gating(gate.values(k));
      ::store<Dgate>(args, tile, row, k, dx * x.values(k) * gating.slope);
      dx = dx * gating.value;
    }
    gradients.dx_scale.add_product(k, dx, branch.values(k));
    ::store<Dx>(args, tile, row, k, XScale::kPresent ? dx * parameters.x_scale.values(k) : dx);
    ::store<Dresidual>(args, tile, row, k, dx);
  }

 private:
  // The gradient of y, summed over its readers.
  DEVICE Values dy_sum(int k) const {
    Values sum = dy.values(k);
    if constexpr (Dy1::kPresent) sum = sum + dy1.values(k);
    if constexpr (Dy2::kPresent) sum = sum + dy2.values(k);
    if constexpr (Dy3::kPresent) sum = sum + dy3.values(k);
    if constexpr (Dy4::kPresent) sum = sum + dy4.values(k);
    if constexpr (Dy5::kPresent) sum = sum + dy5.values(k);
    return sum;
  }

  // With kFromOutput, the operand x holds y.
  DEVICE Values xhat(const Args& args, const Parameters<T>& parameters, int k) const {
    if constexpr (kFromOutput) return parameters.undo(args, k, x.values(k));
    Values values = kRotatesFirst ? held[k] : x.values(k);
    if constexpr (kGateBefore) values = Gating<Values>(gate.values(k)).times(values);
    return centred(values, statistics.mean) * statistics.rstd;
  }

  // Past the row's end xhat is -mean * rstd, which may overflow.
  DEVICE Values padded_xhat(const Args& args, const T& tile, const Parameters<T>& parameters, int k) const {
    if constexpr (kCentered) return tile.zero_padding(k, xhat(args, parameters, k));
    else return xhat(args, parameters, k);
  }

  DEVICE Values dnorm(const Parameters<T>& parameters, int k) const {
    if constexpr (kRotatesLast || kActivates || kGateAfter) return held[k];
    else return parameters.gained(k, dy_sum(k));
  }

  Fragment<X, T> x, partner_x;
  Fragment<Dy, T> dy, partner_dy;
  Fragment<Dy1, T> dy1;
  Fragment<Dy2, T> dy2;
  Fragment<Dy3, T> dy3;
  Fragment<Dy4, T> dy4;
  Fragment<Dy5, T> dy5;
  Fragment<Gate, T> gate;
  Fragment<Dgate, T> dgate;
  Fragment<Dtotal, T> dtotal;
  Fragment<Branch, T> branch;
  Rotation<T> rotation;
  // Where x is rotated first and the partners are in memory, the thread works out their gradients too.
  Rotation<T> own_tables, partners_tables;
  Parameters<T> partner_parameters;
  Values held[T::kVectors];
};

// One span of one row going backward, held in registers. With g = dy * weight:
//   dx = rstd * (g - xhat * mean(g * xhat) - mean(g)), the last term only for a centred norm
//   dweight = sum of dy * xhat, and dbias = sum of dy, down the rows
#include "column_sums.cuh"
#include "element.cuh"

constexpr int kRowSums = 1 + kCentered;
using GradientSums = Vector<Acc, kRowSums>;  // of g * xhat, and of g

template <class T> struct ParameterGradients {
  ColumnSums<Dweight, T> dweight;
  ColumnSums<Dbias, T> dbias;

  DEVICE void store(const Args& args, const T& tile, i64 walker, i64 group) const {
    dweight.store(args, tile, walker * args.groups + group);
    dbias.store(args, tile, walker * args.groups + group);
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
    use(gate);
    use(dtotal);
  }
  DEVICE void load(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) { fragment.load(args, tile, row); });
  }
  DEVICE void prefetch(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) { fragment.prefetch(args, tile, row); });
  }
  DEVICE void stay_packed(const Args& args) {
    for_each_fragment([&](auto& fragment) { fragment.stay_packed(args); });
  }

  DEVICE GradientSums sums(const Args& args, const T& tile, const Parameters<T>& parameters, int k) const {
    const Values g = parameters.scaled(args, k, daffine(k));
    Values normalised = xhat(args, parameters, k);
    if constexpr (kCentered) normalised = tile.zero_padding(k, normalised);  // mean * rstd may overflow
    return GradientSums::each([&](int i) { return dot(g, i == 0 ? normalised : Values(1)); });
  }

  // Loads a row and its parameters, and sums over the span.
  DEVICE GradientSums load_and_sum(const Args& args, const T& tile, const Row& row, Parameters<T>& parameters) {
    load(args, tile, row);
    statistics = read_statistics(args, row);
    parameters.load(args, tile, row);
    GradientSums parts[T::kVectors];
    UNROLL for (int k = 0; k < T::kVectors; k++) parts[k] = sums(args, tile, parameters, k);
    return SpanReducer<T, kRowSums>(tile)(parts);
  }

  DEVICE void add_to(ParameterGradients<T>& gradients, const Args& args, const Parameters<T>& parameters, int k) const {
    if constexpr (Dy::kPresent) {
      gradients.dweight.add_product(k, daffine(k), round_to<XhatFormat>(xhat(args, parameters, k)));
      gradients.dbias.add(k, daffine(k));
    }
  }

  // Stores vector k of dx, dresidual and dgate, given the sums over the whole row.
  DEVICE void store(const Args& args, const T& tile, const Row& row, const Parameters<T>& parameters,
                    const GradientSums& sums, int k) const {
    const GradientSums means = sums * args.inverse_cols;
    const Values normalised = xhat(args, parameters, k);
    Values dx = multiply_add(normalised, multiply(means.at[0], Acc(-1)), parameters.scaled(args, k, daffine(k)));
    dx = centred(dx, means.at[kRowSums - 1]);
    if constexpr (!Dy::kPresent) dx = dtotal.values(k);
    else if constexpr (Dtotal::kPresent) dx = multiply_add(dx, statistics.rstd, dtotal.values(k));
    else dx = dx * statistics.rstd;

    if constexpr (kGated) {
      const Gating<Values> gating(gate.values(k));
      const Values dactivation = kGateFirst ? dx * x.values(k) : dy.values(k) * parameters.apply(args, k, normalised);
      ::store<Dgate>(args, tile, row, k, dactivation * gating.slope);
      if constexpr (kGateFirst) dx = dx * gating.value;
    }
    ::store<Dx>(args, tile, row, k, dx);
    ::store<Dresidual>(args, tile, row, k, dx);
  }

 private:
  // With kFromOutput, the operand x holds y.
  DEVICE Values xhat(const Args& args, const Parameters<T>& parameters, int k) const {
    if constexpr (kFromOutput) return parameters.undo(args, k, x.values(k));
    Values values = x.values(k);
    if constexpr (kGateBefore) values = values * Gating<Values>(gate.values(k)).value;
    return centred(values, statistics.mean) * statistics.rstd;
  }

  // The gradient of xhat * weight + bias.
  DEVICE Values daffine(int k) const {
    if constexpr (kGateAfter) return dy.values(k) * Gating<Values>(gate.values(k)).value;
    else return dy.values(k);
  }

  Fragment<X, T> x;
  Fragment<Dy, T> dy;
  Fragment<Gate, T> gate;
  Fragment<Dtotal, T> dtotal;
};

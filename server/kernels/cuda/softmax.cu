// The row softmax: see `Backend.row_softmax` for what it computes, and softmax.py for how teams are shaped.
//
// A team takes one position. Its first sweep finds the max and the sum of exponentials together, and leaves as
// much of the row as fits in shared memory. The last sweep writes the gradient, starting with the part that did
// not fit, which is then still in L2. Dense targets, entropy and argmax need a sweep between the two.

#include "sweeps.cuh"

template <class Real>
struct SoftmaxArguments {
  Operand logits, probabilities, grad, grad_probabilities;
  const int64* labels;
  const Real *weight, *scale;
  Real *loss, *lse, *entropy;
  int64* argmax;
  int64 positions, classes, inner;
  int64 team_size, team_spacing, kept_packs;  // the last in shared memory, ahead of the team's scratch
  int64 ignore_index;
  double smoothing, z_loss, softcap, logit_scale;
};

// A product that is not fused with a later subtraction, so that the max minus itself stays 0.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// 16-bit logits arrive too fast for the full exp, and their own rounding is far coarser than this one's.
template <class T>
__device__ Arithmetic<T> exponential(Arithmetic<T> x) {
  if constexpr (sizeof(T) == 2) return quick_exp2(x * 1.44269504f);
  else return exp(x);
}

// Σ exp(z − max) over the logits so far. The terms at the max are counted apart, so that they do not drown
// the others. That also keeps ∞ − ∞ out, and `below` is NaN only if a logit is.
template <class T>
struct Tally {
  using Real = Arithmetic<T>;
  Real max_logit = -infinity<Real>(), at_max = 0;
  double below = 0;

  template <class Precision>
  __device__ void raise_to(Real higher) {
    if (higher > max_logit) {
      below = (below + at_max) * exp(Precision(max_logit) - Precision(higher));
      max_logit = higher, at_max = 0;
    }
  }

  template <int N>
  __device__ void add(const Real (&z)[N]) {
    Real highest = z[0], partial = 0;
#pragma unroll
    for (int k = 1; k < N; k++) highest = fmax(highest, z[k]);
    // Single logits that ascend raise the max so often that float32's errors would add up.
    if constexpr (N == 1) raise_to<double>(highest);
    else raise_to<Real>(highest);
#pragma unroll
    for (int k = 0; k < N; k++) {
      // As a choice between exponents, since one between terms would be compiled to a branch.
      partial += exponential<T>(z[k] == max_logit ? -infinity<Real>() : z[k] - max_logit);
      if (z[k] == max_logit) at_max += 1;
    }
    below += partial;
  }
};

// One thread's part in one position. If `packed`, classes are contiguous and most are moved in packs.
template <class T, bool packed, bool capped>
struct Position {
  using Real = Arithmetic<T>;
  static constexpr int N = PACK<T>;
  static constexpr int FIRST_PACKED = 2 * N;  // a whole 32-byte sector comes before the packs

  const SoftmaxArguments<Real>& args;
  const Team team;
  const int64 number = team.number();
  const bool exists = number < args.positions;
  const int64 outer = packed ? number : number / args.inner, inner = packed ? 0 : number % args.inner;
  const T* const logits = static_cast<const T*>(args.logits.data) + args.logits.offset(outer, 0, inner);
  const Real logit_scale = args.logit_scale, softcap = args.softcap, inverse_softcap = capped ? 1 / softcap : 0;

  int label = -1;    // if there is one that counts
  int classes = 0;   // to read, which is none if no result depends on them
  int kept_end = 0;  // of the packs that the first sweep leaves in shared memory
  Real max_logit, rest, log_sum_exp, mass;  // Σ exp(z − max) is 1 + rest, and `mass` is m with z_loss's share

  __device__ void run() {
    const bool labelled = exists && args.labels, describes = args.lse || args.entropy || args.argmax;
    const bool ignored = labelled && args.labels[number] == args.ignore_index;
    if (exists && (describes || !ignored)) classes = args.classes;

    Tally<T> tally = first_sweep();
    if (labelled && !ignored) label = args.labels[number];
    max_logit = team.reduce(tally.max_logit, -infinity<Real>(), [](Real a, Real b) { return fmax(a, b); });
    // Between two reductions: shared memory is filled, and no gradient lies over the logits yet.
    const Real labelled_z = label < 0 ? 0 : transformed(load(label));
    report(args.lse, normalise(tally));

    Real dot = 0;
    mass = 0;
    if (is_dense()) weigh_dense_target(dot);
    if (label >= 0) mass += label_term(), dot += weighted(label_term(), labelled_z - max_logit);
    Real loss = mass * log_sum_exp - dot;
    if (args.z_loss) {
      const Real lse = max_logit + log_sum_exp;
      loss += Real(args.z_loss) * lse * lse;
      mass += 2 * Real(args.z_loss) * lse;
    }
    if (describes) describe();
    report(args.loss, ignored ? 0 : loss);

    if (!exists) return;
    if (ignored) clear_gradient();
    else if (args.grad.data || args.grad_probabilities.data) write_gradients(labelled_z);
  }

  template <class Value>
  __device__ void report(Value* results, Value value) const {
    if (results && exists && team.rank == 0) results[number] = value;
  }

  // The logits

  // The copy in shared memory is skewed as the row is, and starts with the bytes around FIRST_PACKED.
  __device__ const T* kept(int c) const {
    return reinterpret_cast<const T*>(shared_memory() + skew_of(logits)) + (c - FIRST_PACKED);
  }

  __device__ Real load(int c) const {
    if constexpr (packed) return widen(c >= FIRST_PACKED && c < kept_end - N ? *kept(c) : logits[c]);
    else return widen(logits[c * args.logits.strides[1]]);
  }

  // z
  __device__ Real transformed(Real logit) const {
    const Real scaled = rounded_product(logit, logit_scale);
    if constexpr (!capped) return scaled;
    else return logit == -infinity<Real>() ? logit : rounded_product(softcap, tanh(scaled * inverse_softcap));
  }

  // Calls visit(class, z) for this thread's classes outside [skip_from, skip_to).
  template <class Visit>
  __device__ void for_each_logit(Visit visit, int skip_from = 0, int skip_to = 0) const {
    for_each_element(
        team, classes, skip_from, skip_to, [&](int c) { return load(c); },
        [&](int c, Real logit) { visit(c, transformed(logit)); });
  }

  __device__ Tally<T> first_sweep() {
    Tally<T> tally;
    int end = FIRST_PACKED, split = FIRST_PACKED;
    if constexpr (packed) {
      end = end_of_packs<T>(FIRST_PACKED, classes);
      split = min(end, FIRST_PACKED + int(args.kept_packs) * N);
      auto add = [&](int, uint4 words, uint4) {
        Real z[N];
        unpack<T>(words, z);
#pragma unroll
        for (int k = 0; k < N; k++) z[k] = transformed(z[k]);
        tally.add(z);
      };
      auto keep_and_add = [&](int index, uint4 words, uint4 aligned) {
        reinterpret_cast<uint4*>(shared_memory())[index] = aligned;
        add(index, words, aligned);
      };
      for_each_pack(team, logits + FIRST_PACKED, (split - FIRST_PACKED) / N, LastLoad(), keep_and_add);
      for_each_pack(team, logits + split, (end - split) / N, PlainLoad(), add);
    }
    for_each_logit([&](int, Real z) { tally.template add<1>({z}); }, FIRST_PACKED, end);
    kept_end = split;
    return tally;
  }

  // Sets `rest` and `log_sum_exp`, and returns lse.
  __device__ Real normalise(Tally<T> tally) {
    tally.template raise_to<Real>(max_logit);
    const Real below = team.sum(Real(tally.below)), at_max = team.sum(tally.at_max);
    const bool has_nan = below != below, infinite = fabs(max_logit) == infinity<Real>();
    rest = infinite ? max_logit - max_logit : below + (at_max - 1);
    log_sum_exp = log1p(rest);
    return infinite && !has_nan ? max_logit : max_logit + log_sum_exp;
  }

  // Writes `entropy` and `argmax`.
  __device__ void describe() const {
    if (!args.entropy && !args.argmax) return;
    double sum_exp_logit = 0;
    int first = classes;  // NaNs count from −classes, so that they come before any max
    for_each_logit([&](int c, Real z) {
      sum_exp_logit += weighted(exponential<T>(z - max_logit), z - max_logit);
      if (z == max_logit || z != z) first = min(first, z == max_logit ? c : c - classes);
    });
    first = team.reduce(first, classes, [](int a, int b) { return min(a, b); });
    report(args.argmax, int64(first < 0 ? first + classes : first));
    report(args.entropy, log_sum_exp - team.sum(Real(sum_exp_logit)) / (1 + rest));
  }

  // The target, q

  __device__ bool is_dense() const { return args.probabilities.data || args.smoothing; }
  __device__ Real class_weight(int c) const { return args.weight ? args.weight[c] : 1; }
  __device__ Real label_term() const { return Real(1 - args.smoothing) * class_weight(label); }
  __device__ Real even_share() const { return args.smoothing / args.classes; }

  // All of q but the label's term.
  __device__ Real dense_term(int c, Real share) const {
    if (const Operand& p = args.probabilities; p.data) {
      share += Real(1 - args.smoothing) * p.template read<Real>(p.offset(outer, c, inner));
    }
    return class_weight(c) * share;
  }

  // Sets `mass` and `dot` to Σq and q·s of the dense terms.
  __device__ void weigh_dense_target(Real& dot) {
    const Real share = even_share();
    double own_mass = 0, own_dot = 0;
    for_each_logit([&](int c, Real z) {
      const Real q = dense_term(c, share);
      own_mass += q, own_dot += weighted(q, z - max_logit);
    });
    mass = team.sum(Real(own_mass)), dot = team.sum(Real(own_dot));
  }

  // The gradients

  __device__ void clear_gradient() const {
    if (!args.grad.data) return;
#pragma unroll 1
    for (int c = team.rank; c < args.classes; c += team.size) {
      args.grad.write(args.grad.offset(outer, c, inner), Real(0));
    }
  }

  __device__ void write_gradients(Real labelled_z) const {
    const Real scale = args.scale[number], factor = scale * logit_scale, ratio = mass / (1 + rest);
    const Real share = even_share();
    auto chained = [&](Real z, Real gradient) {
      if constexpr (capped) {
        const Real saturation = fmax(z * inverse_softcap, Real(-1));
        gradient *= (1 - saturation) * (1 + saturation);
      }
      return gradient * factor;
    };
    auto unlabelled = [&](Real z, Real q) { return chained(z, exponential<T>(z - max_logit) * ratio - q); };

    Real at_label = 0;
    if (label >= 0) {
      const Real term = exponential<T>(labelled_z - max_logit), q = dense_term(label, share);
      // Under a plain label m·softmax − q is (term − sum_exp)·m/sum_exp, which keeps its digits near 0.
      const bool plain = !is_dense() && !args.z_loss;
      at_label = chained(labelled_z, plain ? (term - 1 - rest) * ratio : term * ratio - q - label_term());
    }

    T* const row = packed ? packed_gradient() : nullptr;
    const int begin = FIRST_PACKED + (32 - skew_of(row, 32)) % 32 / sizeof(T);
    const int end = row ? end_of_packs<T>(begin, classes) : begin;
    auto write = [&](int c, Real z) {
      if (const Operand& grad = args.grad; grad.data) {
        grad.write(grad.offset(outer, c, inner), c == label ? at_label : unlabelled(z, dense_term(c, share)));
      }
      if (const Operand& grad = args.grad_probabilities; grad.data) {
        const Real weight = scale * Real(args.smoothing - 1) * class_weight(c);
        grad.write(grad.offset(outer, c, inner), weighted(weight, z - max_logit - log_sum_exp));
      }
    };
    for_each_logit(write, begin, end);
    if (!row) return;

    auto write_packs_from = [&](int start) {
      return [&, start](int index, uint4 words) {
        const int c = start + index * N;
        Real z[N];
        unpack<T>(words, z);
#pragma unroll
        for (int k = 0; k < N; k++) z[k] = unlabelled(transformed(z[k]), share);
        __stcs(reinterpret_cast<uint4*>(row + c), pack<T>(z));
        if (unsigned(label - c) < N) row[label] = narrow<T>(at_label);
      };
    };
    const int split = end_of_packs<T>(begin, kept_end);
    for_each_aligned_pack<BACKWARDS>(team, logits + split, (end - split) / N, LastLoad(), write_packs_from(split));
    for_each_aligned_pack(team, kept(begin), (split - begin) / N, PlainLoad(), write_packs_from(begin));
  }

  // The row of the gradient, if it lies in memory as the logits do and is a function of them alone.
  __device__ T* packed_gradient() const {
    if (!args.grad.data || args.grad.format != args.logits.format || args.grad.strides[1] != 1) return nullptr;
    if (args.probabilities.data || args.grad_probabilities.data || (args.weight && args.smoothing)) return nullptr;
    T* const row = static_cast<T*>(args.grad.data) + args.grad.offset(outer, 0, inner);
    return skew_of(row) == skew_of(logits) ? row : nullptr;
  }
};

template <class T, bool packed, bool capped>
__global__ void __launch_bounds__(1024) row_softmax(const __grid_constant__ SoftmaxArguments<Arithmetic<T>> args) {
  const Team team(args.team_size, packed ? 1 : args.team_spacing, shared_memory() + 16 * args.kept_packs);
  Position<T, packed, capped>{args, team}.run();
}

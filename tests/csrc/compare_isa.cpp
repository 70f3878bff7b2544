// Runs every kernel built as `tested` beside the portable build, on the same random inputs.
//
// The case tables hold the portable build to the fp64 oracles. This carries that over to code that
// cannot be loaded into this Python: NEON under an emulator, and 16 lanes without AVX-512.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#include "api/kernels.h"

RL_DECLARE_KERNELS(tested)

using namespace rl;

namespace {

std::mt19937 random_bits(1);
std::deque<std::vector<char>> arena;
int comparisons = 0, failures = 0;

template <class T, class Draw>
T* array(int64_t n, Draw draw) {
  T* data = reinterpret_cast<T*>(arena.emplace_back(n * sizeof(T)).data());
  for (int64_t i = 0; i < n; ++i) data[i] = draw();
  return data;
}

float uniform() { return (random_bits() >> 8) * 0x1p-24f; }
float* floats(int64_t n, float spread = 2) {
  return array<float>(n, [&] { return spread * (2 * uniform() - 1); });
}
bool* flags(int64_t n, float share) {
  return array<bool>(n, [&] { return uniform() < share; });
}

double value_at(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  const int bits = static_cast<const uint16_t*>(data)[i];
  const int width = dtype == DType::kFloat16 ? 10 : 7, bias = dtype == DType::kFloat16 ? 15 : 127;
  const int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
  const double size =
      std::ldexp(fraction + (exponent ? 1 << width : 0), std::max(exponent, 1) - bias - width);
  return bits >> 15 ? -size : size;
}

struct Output {
  void* data;
  int64_t count;
  DType dtype = DType::kFloat32;
  bool updated = false;
};

template <class Args>
void compare(const std::string& name, const Args& args, const std::vector<Output>& outputs,
             double absolute = 1e-5) {
  const Context serial{[](int64_t n, int64_t, Context::Body body, void* c) { body(0, n, c); }, 2};
  std::vector<double> results[2];
  std::vector<std::string> before;
  for (const Output& o : outputs) {
    before.emplace_back(static_cast<const char*>(o.data), o.count * element_bytes(o.dtype));
  }
  for (int side = 0; side < 2; ++side) {
    // Adam updates its outputs, and a step its states. Every other output must all be written.
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!std::is_same_v<Args, Adam> && !outputs[i].updated)
        before[i].assign(before[i].size(), 0x70 + side);
      std::memcpy(outputs[i].data, before[i].data(), before[i].size());
    }
    side ? tested::run(args, serial) : portable::run(args, serial);
    for (const Output& o : outputs) {
      for (int64_t i = 0; i < o.count; ++i) results[side].push_back(value_at(o.data, o.dtype, i));
    }
  }
  double relative = 2e-5;
  for (const Output& o : outputs) relative = o.dtype == DType::kFloat32 ? relative : 1e-2;
  ++comparisons;
  for (size_t i = 0; i < results[0].size(); ++i) {
    const double expected = results[0][i], got = results[1][i];
    if (std::abs(got - expected) <= absolute + relative * std::abs(expected)) continue;
    std::printf("%s: element %zu is %g, not %g\n", name.c_str(), i, got, expected);
    ++failures;
    return;
  }
}

// Values between 1/2 and 4 in size, of either sign.
void* values(int64_t n, DType dtype) {
  if (dtype == DType::kFloat32) return floats(n, 4);
  const bool half = dtype == DType::kFloat16;
  return array<uint16_t>(n, [&] {
    return (random_bits() & 0x8000) + (half ? 0x3800 : 0x3f00) +
           random_bits() % (half ? 3072 : 384);
  });
}

void row_kernels(int64_t vocab, DType dtype) {
  const int64_t rows = 6;
  const Logits logits{values(rows * vocab, dtype), dtype, rows, vocab, 1, 1, {rows}, {vocab}};
  const int64_t* tokens = array<int64_t>(rows, [&] { return random_bits() % vocab; });
  float* stats = floats(4 * rows);
  for (const Transform transform : {Transform{1.4f, 0}, Transform{5.0f, 0.3f}}) {
    const bool* mask = flags(rows, 0.8f);
    float *entropy = stats + rows, *peak = stats + 2 * rows, *log_sum = stats + 3 * rows;
    compare("logprob forward",
            LogprobForward{logits, transform, tokens, mask, stats, entropy, peak, log_sum},
            {{stats, 4 * rows}});
    float* gradient = floats(rows * vocab);
    compare("logprob backward",
            LogprobBackward{logits, transform, tokens, mask, entropy, peak, log_sum, floats(rows),
                            floats(rows), gradient, dtype},
            {{gradient, rows * vocab, dtype}});
  }
  // A token is compared through its log-prob.
  const double* uniforms = array<double>(rows, uniform);
  int64_t* drawn = array<int64_t>(rows, [] { return 0; });
  for (int options = 0; options < 9; ++options) {
    compare("sample",
            Sample{logits, uniforms, 1.4f, options == 8, options & 1 ? 40 : 0,
                   options & 2 ? 0.7 : 1.0, options & 4 ? 0.1f : 0.0f, drawn, stats},
            {{stats, rows}});
  }
}

void scans(int64_t batch, int64_t time, bool along_time) {
  const int64_t n = batch * time, across = along_time ? time : 1, along = along_time ? 1 : batch;
  float* out = floats(2 * n);
  for (int options = 0; options < 8; ++options) {
    const auto numbers = [&](bool given) {
      return Series<const float>{given ? floats(n) : nullptr, across, along};
    };
    const auto marks = [&](bool given, float share) {
      return Series<const bool>{given ? flags(n, share) : nullptr, across, along};
    };
    compare("scan",
            Scan{batch,
                 time,
                 numbers(true),
                 numbers(true),
                 numbers(options & 1),
                 {},
                 numbers(options & 2),
                 marks(true, 0.05f),
                 marks(options & 1, 0.05f),
                 marks(options & 4, 0.7f),
                 0.9f,
                 0.8f,
                 1.2f,
                 0.9f,
                 {out, across, along},
                 {out + n, across, along}},
            {{out, 2 * n}});
  }
}

void losses(int64_t rows, int64_t length) {
  const int64_t n = rows * length;
  float* out = floats(kSums + 2 * n);
  for (int options = 0; options < 36; ++options) {
    const bool by_row = options & 1, other = options & 2;
    const Objective objective{Surrogate(options % 3),
                              0.8f,
                              1.3f,
                              1.6f,
                              KlEstimator(options / 12),
                              0.1f,
                              other,
                              0.02f,
                              by_row,
                              other,
                              0.5f,
                              2.0f,
                              by_row};
    const auto near = [&] { return floats(n, 0.4f); };
    compare(
        "policy terms",
        PolicyTerms{n, rows, nullptr, length, near(), near(), near(), near(), near(), near(),
                    near(), flags(n, 0.8f), by_row, objective, out, out + kSums, out + kSums + n},
        {{out, kSums + 2 * n}});
  }
}

// A prompt of 100 tokens, two completions with an empty turn before one, and a second tree.
void attention(int64_t group, int64_t dim, int64_t v_dim, DType dtype) {
  const Segment segments[] = {{0, 100, -1, 0},
                              {100, 117, 0, 100},
                              {117, 117, 0, 100},
                              {117, 120, 2, 100},
                              {120, 125, -1, 0}};
  const Span spans[] = {{0, 100}, {100, 117}, {0, 100}, {117, 120}, {0, 0}, {120, 125}};
  const int64_t n = 125, q_size = n * group * dim, k_size = n * dim;
  const int64_t out_size = n * group * v_dim, v_size = n * v_dim;
  const auto heads = [&](int64_t count, int64_t size) {
    return Heads{values(n * count * size, dtype), count * size, size, size};
  };
  void *out = values(out_size, dtype), *d_q = values(q_size, dtype);
  void *d_k = values(k_size, dtype), *d_v = values(v_size, dtype);
  float *log_sum = floats(n * group), *d_sinks = floats(n * group);
  for (int options = 0; options < 3; ++options) {
    Attention in{dtype,
                 n,
                 n,
                 group,
                 1,
                 heads(group, dim),
                 heads(1, dim),
                 heads(1, v_dim),
                 0.2f / std::sqrt(float(dim)),
                 options == 1 ? 2.5f : 0,
                 options == 1 ? 40 : 0};
    if (options) in.sinks = {values(group, dtype), dtype};
    const Tree tree{segments, 5, options != 2};
    compare("attention forward", AttentionForward{in, tree, out, log_sum},
            {{out, out_size, dtype}, {log_sum, n * group}});
    compare("attention backward",
            AttentionBackward{in,
                              tree,
                              {out, group * v_dim, v_dim, v_dim},
                              heads(group, v_dim),
                              log_sum,
                              d_q,
                              d_k,
                              d_v,
                              options ? d_sinks : nullptr},
            {{d_q, q_size, dtype},
             {d_k, k_size, dtype},
             {d_v, v_size, dtype},
             {d_sinks, options ? n * group : 0}},
            1e-4);
    in.queries = 3;
    compare("decode", Decode{in, spans, 2, out}, {{out, 3 * group * v_dim, dtype}});
  }
}

constexpr DType kDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// Rows with gaps between them.
InputRows input(int64_t rows, int64_t width, DType dtype) {
  return {values(rows * (width + 3), dtype), dtype, width + 3};
}

OutputRows output(int64_t count, DType dtype) { return {values(count, dtype), dtype}; }

void norms(int64_t width, DType dtype) {
  const int64_t rows = 19, n = rows * width;
  for (const DType other : kDTypes) {
    const Norm in{rows, width, input(rows, width, dtype), input(1, width, other), 0.01f, 1.0f};
    const OutputRows out = output(n, dtype), d_weight = output(width, other);
    const OutputRows sum = output(n, other == dtype ? dtype : DType::kFloat32);
    const OutputRows d_copy = output(n, other);
    compare("norm", NormForward{in, {}, out, {}}, {{out.data, n, dtype}});
    compare("added norm", NormForward{in, input(rows, width, other), out, sum},
            {{out.data, n, dtype}, {sum.data, n, sum.dtype}});
    compare("norm backward",
            NormBackward{in, input(rows, width, other), input(rows, width, dtype), out, d_copy,
                         d_weight},
            {{out.data, n, dtype}, {d_copy.data, n, other}, {d_weight.data, width, other}}, 1e-4);
  }
}

void gates(int64_t width, DType dtype) {
  const int64_t rows = 3, n = rows * width;
  const OutputRows first = output(n, dtype), second = output(n, dtype);
  for (const Gate gate : {Gate::kSilu, Gate::kGeluTanh, Gate::kGelu}) {
    const Gated in{rows, width, input(rows, width, dtype), input(rows, width, dtype), gate};
    compare("gated", GatedForward{in, first}, {{first.data, n, dtype}});
    compare("gated backward", GatedBackward{in, input(rows, width, dtype), first, second},
            {{first.data, n, dtype}, {second.data, n, dtype}});
  }
}

// Four rows, of which one is padding, over a pool of five states.
StatePool pool(int64_t size) {
  static const int64_t slots[] = {3, -1, 0, 4};
  return {floats(5 * size), slots, 5, size};
}

Output states_of(const StatePool& x) {
  return {x.states, x.capacity * x.size, DType::kFloat32, true};
}

// A prompt with an empty turn and two short completions, and the step.
void convolutions(int64_t channels, int64_t reach, DType dtype) {
  static const int64_t offsets[] = {0, 70, 70, 71, 73}, parents[] = {-1, 0, 1, 0}, finals[] = {2};
  const int64_t n = 73 * channels, size = reach * channels, taps = size + channels;
  const ConvFilter filter{channels,
                          reach,
                          {floats(taps, 0.3f), DType::kFloat32, reach + 1},
                          input(1, channels, dtype),
                          reach == 3};
  const ConvTree in{
      filter, input(73, channels, dtype), 4, offsets, parents, floats(size), size, channels, 1,
      finals};
  const OutputRows out = output(n, dtype), d_weight = output(taps, dtype);
  const OutputRows d_bias = output(channels, dtype);
  float* state = floats(size);
  compare("conv", ConvForward{in, out, state}, {{out.data, n, dtype}, {state, size}});
  compare("conv backward",
          ConvBackward{in, input(73, channels, dtype), floats(size), out, d_weight, d_bias, state},
          {{out.data, n, dtype},
           {d_weight.data, taps, dtype},
           {d_bias.data, channels, dtype},
           {state, size}},
          2e-4);
  const ConvStep step{filter, 4, in.x, pool(size), out};
  compare("conv step", step, {{out.data, 4 * channels, dtype}, states_of(step.pool)});
}

// Two value heads to one key head.
void recurrences(int64_t group, int64_t k_dim, int64_t v_dim, DType dtype) {
  const TokenRun runs[] = {{0, 0, -1},  {0, 35, 0}, {35, 36, 1},
                           {36, 57, 1}, {0, 0, -1}, {57, 60, 4}};
  const int64_t finals[] = {1, 3, 4}, n = 60, state = group * k_dim * v_dim;
  const auto heads = [&](int64_t count, int64_t dim) {
    return TokenHeads{values(n * count * dim, dtype), dtype, count * dim, dim};
  };
  const auto gate = [&](float most) {
    const float* data = array<float>(n * group, [&] { return most * uniform(); });
    return TokenHeads{data, DType::kFloat32, group, 1};
  };
  const OutputRows out = output(n * group * v_dim, dtype);
  const OutputRows d_q = output(n * k_dim, dtype), d_k = output(n * k_dim, dtype);
  const OutputRows d_g = output(n * group, DType::kFloat32), d_beta = output(n * group, d_g.dtype);
  float *states = floats(3 * state), *d_initial = floats(2 * state);
  for (const bool delta : {false, true}) {
    TreeRecurrence in{n, 1, group, k_dim, v_dim, heads(1, k_dim), heads(1, k_dim)};
    in.v = heads(group, v_dim), in.g = gate(-0.3f), in.beta = delta ? gate(1) : TokenHeads{};
    in.initial = floats(2 * state), in.initial_stride = state, in.scale = 0.1f, in.normalize = true;
    in.runs = runs, in.run_count = 6, in.finals = finals, in.final_count = 3;
    const Output values_out{out.data, n * group * v_dim, dtype};
    compare("recurrence", RecurrenceForward{in, out, states}, {values_out, {states, 3 * state}});
    std::vector<Output> gradients{values_out, {d_initial, 2 * state}, {d_g.data, n * group}};
    for (const OutputRows& x : {d_q, d_k}) gradients.push_back({x.data, n * k_dim, dtype});
    if (delta) gradients.push_back({d_beta.data, n * group});
    compare("recurrence backward",
            RecurrenceBackward{in, heads(group, v_dim), floats(3 * state, 0.1f), d_q, d_k, out, d_g,
                               delta ? d_beta : OutputRows{}, d_initial},
            gradients, 1e-4);
  }
}

void delta_steps(int64_t key_dim, int64_t value_dim, DType dtype) {
  const auto heads = [&](int64_t count, int64_t dim) {
    return StepInput{values(4 * count * dim, dtype), dtype, count * dim, dim};
  };
  const StepInput g{array<float>(8, [] { return -uniform(); }), DType::kFloat32, 2, 1};
  for (const bool delta : {false, true}) {
    const DeltaStep step{4,
                         2,
                         2,
                         key_dim,
                         value_dim,
                         heads(1, key_dim),
                         heads(1, key_dim),
                         heads(2, value_dim),
                         g,
                         delta ? heads(2, 1) : StepInput{},
                         0.1f,
                         delta,
                         pool(2 * key_dim * value_dim),
                         output(8 * value_dim, dtype)};
    compare("delta step", step, {{step.out.data, 8 * value_dim, dtype}, states_of(step.pool)},
            1e-4);
  }
}

// Three query heads to one key head, and a cache that the tokens fill.
void rotations(int64_t dim, int64_t width, DType dtype) {
  static const int64_t slots[] = {3, 0, 4, 2, 1};
  const int64_t tokens = 5, n = tokens * dim;
  const auto heads = [&](int64_t count) {
    return StridedHeads<const void>{values(n * count, dtype), count * dim, dim};
  };
  const OutputRows q = output(3 * n, dtype), k = output(n, dtype), v = output(n, dtype);
  for (const bool normed : {false, true}) {
    const DType other = normed ? DType::kFloat32 : dtype;
    const Rotation rotation{
        dtype, tokens, dim, width, input(tokens, width, other), input(tokens, width, other), 0.01f};
    const InputRows weight = normed ? input(1, dim, other) : InputRows{};
    const OutputRows d_weight = output(dim, other);
    compare("rotary",
            RotaryForward{rotation,
                          {3, heads(3), weight, {q.data, 3 * dim, dim}},
                          {1, heads(1), weight, {k.data, dim, dim}},
                          slots,
                          tokens,
                          heads(1),
                          {v.data, dim, dim}},
            {{q.data, 3 * n, dtype}, {k.data, n, dtype}, {v.data, n, dtype}});
    compare("rotary backward",
            RotaryBackward{rotation,
                           {3, heads(3), weight, heads(3), q, normed ? d_weight : OutputRows{}},
                           {1, heads(1), weight, heads(1), k, {}}},
            {{q.data, 3 * n, dtype}, {k.data, n, dtype}, {d_weight.data, normed ? dim : 0}}, 1e-4);
  }
}

// Every choice of row or column major for the three matrices.
void products(int64_t m, int64_t n, int64_t k) {
  constexpr DType kFloat = DType::kFloat32;
  const float *a = floats(m * k, 0.5f), *b = floats(k * n, 0.5f);
  float* c = floats(m * n);
  for (int major = 0; major < 8; ++major) {
    const bool ta = major & 1, tb = major & 2, tc = major & 4;
    compare("matmul",
            Matmul{m,
                   n,
                   k,
                   {a, kFloat, ta ? 1 : k, ta ? m : 1},
                   {b, kFloat, tb ? 1 : n, tb ? k : 1},
                   {c, kFloat, tc ? 1 : n, tc ? m : 1},
                   false},
            {{c, m * n}});
  }
  // A bf16 weight, which few rows widen in registers.
  const TypedMatrix<const void> weight{values(k * n, DType::kBFloat16), DType::kBFloat16, 1, k};
  compare("matmul", Matmul{m, n, k, {a, kFloat, k, 1}, weight, {c, kFloat, n, 1}, false},
          {{c, m * n}}, 1e-4);
}

void perceptron(int64_t rows, const std::vector<int64_t>& widths) {
  std::vector<Layer> layers;
  const int64_t inputs = widths.front(), outputs = widths.back();
  float *out = floats(rows * outputs), *d_x = floats(rows * inputs);
  std::vector<Output> gradients{{d_x, rows * inputs}};
  for (size_t l = 1; l < widths.size(); ++l) {
    const int64_t n = widths[l - 1], m = widths[l];
    layers.push_back({n, m, floats(m * n, 1.5f / std::sqrt(float(n))), floats(m, 0.5f),
                      floats(m * n), floats(m)});
    gradients.push_back({layers.back().d_weight, m * n});
    gradients.push_back({layers.back().d_bias, m});
  }
  for (int options = 0; options < 6; ++options) {
    const bool transposed = options % 3 == 1;
    const Mlp net{rows,
                  static_cast<int64_t>(layers.size()),
                  layers.data(),
                  Activation(options / 2),
                  options % 2 == 1,
                  {floats(rows * inputs), transposed ? 1 : inputs, transposed ? rows : 1}};
    float* hidden = floats(rows * net.hidden_pitch());
    compare("mlp without a backward", MlpForward{net, nullptr, out}, {{out, rows * outputs}});
    compare("mlp forward", MlpForward{net, hidden, out}, {{out, rows * outputs}});
    compare("mlp backward",
            MlpBackward{net, hidden, out, {floats(rows * outputs), outputs, 1}, d_x}, gradients,
            1e-4);
  }
}

// Two choices, two bits and three reals. The loss scores what was drawn.
void policies(int64_t rows) {
  static const int64_t categories[] = {5, 19};
  static const float bounds[] = {4, -5, 0, 2, 5, 1, 2, -10, -0.35f, 6, 0, INFINITY};
  const int64_t parts = 4, reals = 3, columns = 28;
  bool* allowed = flags(rows * columns, 0.7f);
  for (int64_t i = 0; i < rows; ++i) {
    for (const int64_t j : {2, 23, 24, 27}) allowed[i * columns + j] = true;
  }
  int64_t* choices = array<int64_t>(rows * parts, [] { return 0; });
  float *controls = floats(rows * reals), *draws = floats(rows * (parts + reals));
  float *logprobs = floats(rows), *numbers = floats(1 + ActorCriticLoss::kStats);
  for (int options = 0; options < 16; ++options) {
    const bool own_std = options & 1, masked = options & 2, other = options & 4,
               plain = options & 8;
    Policy policy{rows, 2, 2, reals, categories, other};
    policy.log_std = own_std ? nullptr : floats(reals, 1);
    const int64_t width = policy.width();
    policy.outputs = {floats(rows * width, 1), width, 1};
    policy.allowed = {masked ? allowed : nullptr, columns, 1};
    compare("sample actions",
            SampleActions{policy,
                          plain,
                          {array<float>(rows * parts, uniform), parts, 1},
                          {floats(rows * reals), reals, 1},
                          bounds,
                          {choices, parts, 1},
                          {controls, reals, 1},
                          {draws, parts + reals, 1},
                          logprobs},
            {{draws, rows * (parts + reals)}, {controls, rows * reals}, {logprobs, rows}});

    for (int64_t i = 0; i < rows; ++i) logprobs[i] += uniform() - 0.5f;
    ActorCriticLoss loss{policy, {floats(rows), 1, 0}, {draws, parts + reals, 1}, floats(rows)};
    loss.old_logprobs = plain ? nullptr : logprobs, loss.returns = floats(rows);
    loss.old_values = other ? floats(rows) : nullptr;
    loss.mask = masked ? flags(rows, 0.8f) : nullptr, loss.normalize_advantages = other;
    loss.clip = 0.15f, loss.dual_clip = 1.3f, loss.kl_coef = 0.3f, loss.value_clip = 0.35f;
    loss.value_coef = 0.7f, loss.entropy_coef = 0.2f;
    loss.loss = numbers, loss.stats = numbers + 1;
    loss.d_outputs = {floats(rows * width), width, 1};
    loss.d_log_std = floats(reals), loss.d_values = floats(rows);
    compare("actor-critic loss", loss,
            {{numbers, 1 + ActorCriticLoss::kStats},
             {loss.d_outputs.data, rows * width},
             {loss.d_log_std, own_std ? 0 : reals},
             {loss.d_values, rows}});
  }
}

void adam(const std::vector<int64_t>& sizes) {
  std::vector<AdamSlot> slots;
  float* norm = floats(1);
  std::vector<Output> outputs{{norm, 1}};
  for (const int64_t n : sizes) {
    const AdamSlot x{n,
                     n % 2 == 1,
                     floats(n),
                     floats(n),
                     floats(n, 0.3f),
                     array<float>(n, [] { return 0.01f + uniform(); }),
                     array<float>(1, [] { return 3; })};
    slots.push_back(x);
    for (float* data : {x.parameter, x.mean, x.square}) outputs.push_back({data, n});
    outputs.push_back({x.step, 1});
  }
  for (const double max_norm : {0.5, double(INFINITY)}) {
    const int64_t count = slots.size();
    compare("adam", Adam{count, slots.data(), 0.35, 0.8, 0.95, 1e-3, 0.1, max_norm, norm}, outputs);
  }
}

}  // namespace

int main() {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t vocab : {1, 7, 64, 67, 2048, 4133}) row_kernels(vocab, dtype);
    attention(3, 19, 37, dtype), attention(1, 64, 48, dtype);
    for (const int64_t width : {7, 64, 115}) norms(width, dtype), gates(width, dtype);
    rotations(64, 64, dtype), rotations(75, 38, dtype), rotations(9, 0, dtype);
    convolutions(37, 3, dtype), convolutions(64, 1, dtype);
    recurrences(1, 32, 144, dtype), recurrences(3, 19, 37, dtype);
    delta_steps(32, 64, dtype), delta_steps(19, 37, dtype);
  }
  for (const bool along_time : {false, true}) {
    scans(1, 5, along_time), scans(37, 21, along_time), scans(16, 600, along_time);
  }
  losses(3, 5), losses(5, 67);
  products(1, 1, 1), products(13, 67, 9), products(101, 200, 5), products(7, 190, 320);
  products(3, 20, 72), products(200, 50, 400);
  perceptron(1, {1, 1}), perceptron(13, {5, 19, 33, 3}), perceptron(133, {17, 64, 65, 49});
  perceptron(301, {9, 90, 90, 1});
  for (const int64_t rows : {1, 5, 16, 37}) policies(rows);
  adam({1, 3, 16, 17, 67}), adam({8193, 140001});
  std::printf("%d comparisons, %d failures\n", comparisons, failures);
  return failures != 0;
}

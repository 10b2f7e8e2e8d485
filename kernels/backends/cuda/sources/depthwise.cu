// Convolution in two dimensions with small groups, such as depthwise, and its kernel gradient.
//
// A thread takes WIDTH neighbouring features, and a run of RUN places along the last spatial axis.
// Their windows overlap, so each input that it loads serves several taps. See convolution.cuh for
// the macros; the axes are numbered 1 and 2. A band is one row of the window, for one channel.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int INPUTS = GROUPS * CHANNELS, OUTPUTS = GROUPS * FEATURES, BANDS = TAPS_1 * CHANNELS;
constexpr int VECTORS = OUTPUTS / WIDTH, RUNS = (PLACES_2 + RUN - 1) / RUN;
constexpr int ALL_RUNS = BATCH * PLACES_1 * RUNS;

template <class T> INLINE void load_wide(float* values, const T* from, bool exists) {
  T vector[WIDTH] = {};
  if (exists) load<WIDTH>(vector, from);
  EACH_ELEMENT(WIDTH) values[l] = WIDE(vector[l]);
}

// Where a feature's weight for one tap of a band lies in the kernel.
INLINE int weight(int band, int tap, int feature) {
  return ((band / CHANNELS * TAPS_2 + tap) * CHANNELS + band % CHANNELS) * OUTPUTS + feature;
}

struct Run {
  int line, first, feature;  // a line is one batch element and row of the output
  INLINE Run(uint32 number, int vector)
      : line(number / RUNS), first(number % RUNS * RUN), feature(vector * WIDTH) {}

  INLINE bool has(int place) const { return PLACES_2 % RUN == 0 || first + place < PLACES_2; }
  INLINE Offset output(int place) const {
    return ((Offset)line * PLACES_2 + first + place) * OUTPUTS + feature;
  }

  // Calls use(place, tap, input) for each of its places, and each tap in one band.
  template <class Use> INLINE void each_term(const Element* input, int band, Use use) const {
    const int row = line % PLACES_1 * STRIDE_1 + band / CHANNELS * DILATION_1 - BEFORE_1;
    const int left = first * STRIDE_2 - BEFORE_2;
    const bool has_row = (uint32)row < LENGTH_1;
    input += (((Offset)(line / PLACES_1) * LENGTH_1 + row) * LENGTH_2 + left) * INPUTS + band % CHANNELS;
    EACH(column, (RUN - 1) * STRIDE_2 + (TAPS_2 - 1) * DILATION_2 + 1) {
      float x[WIDTH];
      const bool exists = has_row && (uint32)(left + column) < LENGTH_2;
      if constexpr (CHANNELS * FEATURES == 1) {
        load_wide(x, input + column * INPUTS + feature, exists);
      } else {
        EACH_ELEMENT(WIDTH) {
          const Element* const from = input + column * INPUTS + (feature + l) / FEATURES * CHANNELS;
          x[l] = l % (FEATURES % WIDTH ? 1 : WIDTH) ? x[0] : WIDE(exists ? *from : Element());
        }
      }
      EACH(place, RUN) {
        const int reach = column - place * STRIDE_2;
        if (reach >= 0 && reach % DILATION_2 == 0 && reach / DILATION_2 < TAPS_2)
          use(place, reach / DILATION_2, x);
      }
    }
  }
};

#if !SHARES
// From the input and the kernel to the output.
KERNEL(depthwise_forward, LAUNCH_BOUNDS(THREADS, RESIDENT), 3) {
  const uint32 thread = blockIdx.x * THREADS + threadIdx.x;
  if (thread >= ALL_RUNS * VECTORS) return;
  const Run run(thread / VECTORS, thread % VECTORS);
  const Element* const kernel = (const Element*)SLOT(inputs, 1);
  const Element* const input = (const Element*)SLOT(inputs, 0);
  float sums[RUN][WIDTH] = {};
#pragma unroll 1
  for (int band = 0; band < BANDS; ++band) {
    float w[TAPS_2][WIDTH];
    EACH(tap, TAPS_2) load_wide(w[tap], kernel + weight(band, tap, run.feature), true);
    run.each_term(input, band, [&](int place, int tap, const float* x) {
      EACH_ELEMENT(WIDTH) sums[place][l] = fmaf(x[l], w[tap][l], sums[place][l]);
    });
  }
  Element* const output = (Element*)SLOT(outputs, 2);
  EACH(place, RUN) {
    Element values[WIDTH];
    EACH_ELEMENT(WIDTH) values[l] = NARROW(sums[place][l]);
    if (run.has(place)) store<WIDTH>(output + run.output(place), values);
  }
}
#else
// From the input and the output's cotangent to partial[share, *kernel], each the sum over one
// share of the runs. A thread has one band.
KERNEL(depthwise_kernel_gradient, LAUNCH_BOUNDS(THREADS, RESIDENT), 3) {
  const uint32 thread = blockIdx.x * THREADS + threadIdx.x, vector = thread % VECTORS;
  const int band = thread / VECTORS % BANDS, share = thread / (VECTORS * BANDS);
  if (share >= SHARES) return;
  const Element* const input = (const Element*)SLOT(inputs, 0);
  const Element* const output = (const Element*)SLOT(inputs, 1);
  float sums[TAPS_2][WIDTH] = {};
#pragma unroll 1
  for (int number = share; number < ALL_RUNS; number += SHARES) {
    const Run run(number, vector);
    float y[RUN][WIDTH];
    EACH(place, RUN) load_wide(y[place], output + run.output(place), run.has(place));
    run.each_term(input, band, [&](int place, int tap, const float* x) {
      if (run.has(place)) EACH_ELEMENT(WIDTH) sums[tap][l] = fmaf(x[l], y[place][l], sums[tap][l]);
    });
  }
  float* const partial = (float*)SLOT(outputs, 2) + share * (BANDS * TAPS_2 * OUTPUTS);
  EACH(tap, TAPS_2) store<WIDTH>(partial + weight(band, tap, vector * WIDTH), sums[tap]);
}
#endif

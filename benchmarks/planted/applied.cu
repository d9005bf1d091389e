// Kernels from imaging, simulation, finance and data processing, each beside its repair.
// A comment "planted: NAME" marks the lines that a profiler may blame.

#include <cuda_fp16.h>
#include <mma.h>

#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS (gridDim.x * blockDim.x)
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int n)
// Two kernels from one template, with the fault and without.
#define TWINS(name)                                   \
    KERNEL(name##_slow) { name<true>(in, out, n); }   \
    KERNEL(name##_mended) { name<false>(in, out, n); }

__device__ __forceinline__ unsigned hashed(unsigned x) {
    x = (x ^ x >> 16) * 0x45d9f3b;
    x = (x ^ x >> 16) * 0x45d9f3b;
    return x ^ x >> 16;
}

// A thread copies a whole embedding, or a warp does.
template <bool slow> __device__ void embedding(const float* table, float* out, int n) {
    int token = slow ? THREAD : THREAD / 32, row = hashed(token) % 65536;
    for (int k = slow ? 0 : threadIdx.x % 32; k < n; k += slow ? 1 : 32)
        out[token * n + k] = table[row * n + k];  // planted: embedding
}
TWINS(embedding)

// Each thread takes a run of neighbours, or every THREADS-th value.
template <bool slow> __device__ void chunks(const float* in, float* out, int n) {
    float most = 0;
    for (int k = 0; k < n; k++)
        most = fmaxf(most, in[slow ? THREAD * n + k : k * THREADS + THREAD]);  // planted: chunks
    out[THREAD] = most;
}
TWINS(chunks)

// The nine populations of a lattice Boltzmann cell lie together, or each in its own array.
template <bool slow> __device__ void lattice(const float* in, float* out, int n) {
    float f[9], density = 0;
#pragma unroll
    for (int q = 0; q < 9; q++)
        density += f[q] = in[slow ? 9 * THREAD + q : q * n + THREAD];  // planted: lattice
#pragma unroll
    for (int q = 0; q < 9; q++)
        out[slow ? 9 * THREAD + q : q * n + THREAD] = 0.4f * f[q] + 0.6f / 9 * density;  // planted: lattice
}
TWINS(lattice)

// Each thread has a table of its own in shared memory.
template <bool slow> __device__ void own_bins(const float* in, float* out, int n) {
    __shared__ float bins[32 * 256];
    int first = slow ? 32 * threadIdx.x : threadIdx.x, step = slow ? 1 : 256;
    for (int k = 0; k < 32; k++) bins[first + k * step] = 0;  // planted: own_bins
    for (int k = 0; k < n; k++) bins[first + k % 32 * step] += in[k * THREADS + THREAD];  // planted: own_bins
    float most = 0;
    for (int k = 0; k < 32; k++) most = fmaxf(most, bins[first + k * step]);  // planted: own_bins
    out[THREAD] = most;
}
TWINS(own_bins)

// Each lane scores one centroid of 64 coordinates.
template <bool slow> __device__ void centroids(const float* in, float* out, int n) {
    constexpr int pitch = slow ? 64 : 65;
    __shared__ float centres[32 * pitch];
    for (int k = threadIdx.x; k < 32 * 64; k += blockDim.x) centres[k / 64 * pitch + k % 64] = in[k];
    __syncthreads();
    float sum = 0;
    for (int k = 0; k < n; k++) {
        float gap = centres[threadIdx.x % 32 * pitch + k * 5 % 64] - (THREAD / 32 + k);  // planted: centroids
        sum += gap * gap;
    }
    out[THREAD] = sum;
}
TWINS(centroids)

// An edit distance keeps one row of its table. Only a length that the compiler knows puts it in registers.
template <bool slow> __device__ void edits(const float* in, float* out, int n) {
    int row[33], length = slow ? n / 2 : 32, word = hashed(THREAD);
#pragma unroll
    for (int j = 0; j <= length; j++) row[j] = j;
    for (int i = 0; i < n; i++) {
        int letter = in[i * THREADS + THREAD] * 2, corner = row[0]++;
#pragma unroll
        for (int j = 1; j <= length; j++) {
            int above = row[j];  // planted: edits
            row[j] = min(min(above, row[j - 1]) + 1, corner + (letter != (word >> j - 1 & 1)));  // planted: edits
            corner = above;
        }
    }
    out[THREAD] = row[length];
}
TWINS(edits)

__device__ __forceinline__ void oscillators(const float* in, float* out, int n) {
    float x[24], v[24];
#pragma unroll
    for (int k = 0; k < 24; k++) x[k] = in[k * THREADS + THREAD], v[k] = 0;
    for (int step = 0; step < n; step++) {
#pragma unroll
        for (int k = 0; k < 24; k++) v[k] += 0.01f * (x[(k + 1) % 24] - 2 * x[k] + x[(k + 23) % 24]);  // planted: capped
#pragma unroll
        for (int k = 0; k < 24; k++) x[k] += 0.01f * v[k];  // planted: capped
    }
#pragma unroll
    for (int k = 0; k < 24; k++) out[k * THREADS + THREAD] = x[k];
}
// These bounds leave a thread 32 registers.
extern "C" __global__ void __launch_bounds__(256, 8) capped_slow(const float* in, float* out, int n) {
    oscillators(in, out, n);
}
KERNEL(capped_mended) { oscillators(in, out, n); }

// Photons until they are absorbed. In the twin a warp's photons have one fate.
template <bool slow> __device__ void photons(const float* in, float* out, int n) {
    unsigned state = hashed(slow ? THREAD + 1 : THREAD / 32 + 1);
    float depth = in[THREAD];
    while (state % n) {  // planted: photons
        state = hashed(state + 1);
        depth += __cosf(depth) * __logf(1.5f + (state & 255));
    }
    out[THREAD] = depth;
}
TWINS(photons)

// Odd and even threads update different colours, or odd and even warps do.
template <bool slow> __device__ void colours(const float* in, float* out, int n) {
    float x = in[THREAD], y = 1;
    if ((slow ? threadIdx.x : threadIdx.x / 32) % 2) {  // planted: colours
        for (int k = 0; k < n; k++) x = x * y + 0.1f, y = y * 0.9f - x * 0.01f;  // planted: colours
    } else {
        for (int k = 0; k < n; k++) y = fmaxf(y * x, 0.2f), x = x * 0.7f + y * y;  // planted: colours
    }
    out[THREAD] = x + y;
}
TWINS(colours)

// The twin finds a block's largest value before it touches the result.
template <bool slow> __device__ void peak(const float* in, float* out, int n) {
    __shared__ int best;
    if (threadIdx.x == 0) best = 0;
    __syncthreads();
    int own = 0;
    for (int k = THREAD; k < n; k += THREADS) {
        if (slow) atomicMax((int*)out + k % 4, __float_as_int(in[k]));  // planted: peak
        own = max(own, __float_as_int(in[k]));
    }
    if (slow) return;
    own = __reduce_max_sync(~0u, own);
    if (threadIdx.x % 32 == 0) atomicMax(&best, own);
    __syncthreads();
    if (threadIdx.x == 0) atomicMax((int*)out, best);
}
TWINS(peak)

// Sums by a key that is sorted, so that a thread's values have one key.
template <bool slow> __device__ void group_sums(const float* in, float* out, int n) {
    float sum = 0;
    for (int k = 0; k < n; k++) {
        float value = in[(blockIdx.x * n + k) * blockDim.x + threadIdx.x];
        if (slow) atomicAdd(out + 64 * (blockIdx.x / 8), value);  // planted: group_sums
        sum += value;
    }
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (!slow && threadIdx.x % 32 == 0) atomicAdd(out + 64 * (blockIdx.x / 8), sum);
}
TWINS(group_sums)

template <class Real> __device__ void option(const float* in, float* out, int n) {
    Real price = 50 + 50 * in[THREAD], years = Real(0.1) + in[n + THREAD], root = Real(0.3) * sqrt(years);  // planted: option
    Real d = (log(price / 70) + Real(0.065) * years) / root;  // planted: option
    out[THREAD] = price * normcdf(d) - 70 * exp(Real(-0.02) * years) * normcdf(d - root);  // planted: option
}
KERNEL(option_slow) { option<double>(in, out, n); }
KERNEL(option_mended) { option<float>(in, out, n); }

// Pi is a double unless it is cast, and takes the sine with it.
template <bool slow> __device__ void tones(const float* in, float* out, int n) {
    float sum = 0, time = in[THREAD];
    for (int k = 1; k <= n; k++)
        sum += slow ? sin(2 * 3.14159265358979 * k * time) / k : sinf(2 * 3.14159265f * k * time) / k;  // planted: tones
    out[THREAD] = sum;
}
TWINS(tones)

// Products of 64 by 64 matrices of halves, one pair for each block, n times over.
template <bool slow> __device__ void small_products(const float* in, float* out, int n) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) __half a[64][72], b[64][72];
    for (int k = threadIdx.x; k < 4096; k += 512) {
        a[k / 64][k % 64] = in[blockIdx.x * 8192 + k];
        b[k / 64][k % 64] = in[blockIdx.x * 8192 + 4096 + k];
    }
    __syncthreads();
    float* c = out + blockIdx.x * 4096;
    if (slow) {
        float sums[8] = {};
        for (int k = 0; k < 64 * n; k++) {
            float right = b[k % 64][threadIdx.x % 64];  // planted: small_products
            for (int j = 0; j < 8; j++) sums[j] += float(a[threadIdx.x / 64 * 8 + j][k % 64]) * right;  // planted: small_products
        }
        for (int j = 0; j < 8; j++) c[(threadIdx.x / 64 * 8 + j) * 64 + threadIdx.x % 64] = sums[j];
        return;
    }
    int row = threadIdx.x / 128 * 16, column = threadIdx.x / 32 % 4 * 16;
    fragment<matrix_a, 16, 16, 16, __half, row_major> left;
    fragment<matrix_b, 16, 16, 16, __half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> sums;
    fill_fragment(sums, 0);
    for (int k = 0; k < 64 * n; k += 16) {
        load_matrix_sync(left, &a[row][k % 64], 72);
        load_matrix_sync(right, &b[k % 64][column], 72);
        mma_sync(sums, left, right, sums);
    }
    store_matrix_sync(c + row * 64 + column, sums, 64, mem_row_major);
}
TWINS(small_products)

// Follows a chain of indices, so only other warps can hide the latency. Its faults are in the launch.
KERNEL(walk) {
    for (int start = THREAD; start < n; start += THREADS) {
        unsigned line = start / 32;
        float sum = 0;
        for (int hop = 0; hop < 8; hop++) {
            float value = in[line % (1 << 18) * 32 + threadIdx.x % 32];
            sum += value;
            line = hashed(line + (value > 2));
        }
        out[start] = sum;
    }
}

// The mean of each channel, by as many blocks as gridDim.y says.
KERNEL(channel_means) {
    float sum = 0;
    for (int k = blockIdx.y * blockDim.x + threadIdx.x; k < n; k += gridDim.y * blockDim.x) sum += in[blockIdx.x * n + k];
    out[(blockIdx.x * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x] = sum / n;
}

// A block's threads all use one random table in each round. One thread fills it, or each fills its part.
template <bool slow> __device__ void shared_table(const float* in, float* out, int n) {
    __shared__ float table[256];
    float x = in[THREAD];
    for (int round = 0; round < n; round++) {
        for (int k = threadIdx.x; k < 256 && (!slow || threadIdx.x == 0); k += slow ? 1 : 256)
            table[k] = hashed(blockIdx.x + round * 256 + k) * 1e-10f;
        __syncthreads();  // planted: shared_table
        x = 0.5f * x + table[(threadIdx.x + round) % 256];
        __syncthreads();  // planted: shared_table
    }
    out[THREAD] = x;
}
TWINS(shared_table)

// A sum over the block in each step of an iteration: by a tree with a barrier at each level, or by shuffles.
template <bool slow> __device__ void power_steps(const float* in, float* out, int n) {
    __shared__ float parts[1024];
    float x = in[THREAD];
    for (int round = 0; round < n; round++) {
        float total = x * x;
        if (slow) {
            parts[threadIdx.x] = total;
            for (int step = 512; step; step /= 2) {
                __syncthreads();  // planted: power_steps
                if (threadIdx.x < step) parts[threadIdx.x] += parts[threadIdx.x + step];
            }
            __syncthreads();  // planted: power_steps
            total = parts[0];
            __syncthreads();  // planted: power_steps
        } else {
            for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
            if (threadIdx.x % 32 == 0) parts[round % 2 * 32 + threadIdx.x / 32] = total;
            __syncthreads();
            total = parts[round % 2 * 32 + threadIdx.x % 32];
            for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
        }
        x = (x + 0.1f) * rsqrtf(total);
    }
    out[THREAD] = x;
}
TWINS(power_steps)

// A stencil in three dimensions, with threadIdx.x along the planes or along a row.
template <bool slow> __device__ void waves(const float* in, float* out, int n) {
    int first = THREAD % n, y = THREAD / n % n, last = THREAD / n / n;
    int x = slow ? last : first, z = slow ? first : last, at = (z * n + y) * n + x;
    if (min(x, min(y, z)) == 0 || max(x, max(y, z)) == n - 1) return;
    float around = in[at - 1] + in[at + 1] + in[at - n] + in[at + n] + in[at - n * n] + in[at + n * n];  // planted: waves
    out[at] = around - 6 * in[at];  // planted: waves
}
TWINS(waves)

// From planes of 16 channels to pixels. The twin turns them in shared memory.
template <bool slow> __device__ void channels_last(const float* in, float* out, int n) {
    __shared__ float tile[16][257];
    for (int c = 0; c < 16; c++) {
        if (slow) out[THREAD * 16 + c] = in[c * n + THREAD];  // planted: channels_last
        else tile[c][threadIdx.x] = in[c * n + THREAD];
    }
    __syncthreads();
    for (int k = threadIdx.x; !slow && k < 4096; k += 256) out[blockIdx.x * 4096 + k] = tile[k % 16][k / 16];
}
TWINS(channels_last)

// A warp runs a recursive filter along the rows of its tile, one row for each lane.
template <bool slow> __device__ void row_filter(const float* in, float* out, int n) {
    __shared__ float tiles[8][32][slow ? 32 : 33];
    auto tile = tiles[threadIdx.x / 32];
    int lane = threadIdx.x % 32, first = THREAD / 32 * 1024;
    for (int y = 0; y < 32; y++) tile[y][lane] = in[first + y * 32 + lane];
    __syncwarp();
    float state = 0;
    for (int x = 0; x < n; x++) tile[lane][x] = state = 0.8f * state + 0.2f * tile[lane][x];  // planted: row_filter
    __syncwarp();
    for (int y = 0; y < 32; y++) out[first + y * 32 + lane] = tile[y][lane];
}
TWINS(row_filter)

// Atoms of 16 values each in shared memory, kept together or by value.
template <bool slow> __device__ void atoms(const float* in, float* out, int n) {
    __shared__ float values[16 * 256];
    for (int k = threadIdx.x; k < 4096; k += 256) values[k] = in[blockIdx.x * 4096 + k];
    __syncthreads();
    float energy = 0;
    for (int k = 0; k < n; k++) {
        int other = (threadIdx.x + k) % 256, step = slow ? 1 : 256;
        const float* atom = values + (slow ? 16 * other : other);
        energy += atom[0] * rsqrtf(1 + atom[5 * step] + atom[10 * step]);  // planted: atoms
    }
    out[THREAD] = energy;
}
TWINS(atoms)

// Counts of a thread's values in 32 classes, found by an index or by comparisons.
template <bool slow> __device__ void classes(const float* in, float* out, int n) {
    float counts[32] = {};
    unsigned state = in[THREAD] * 1e6f;
    for (int k = 0; k < n; k++) {
        state = state * 1664525 + 1013904223;
        if (slow) counts[state >> 27] += 1;  // planted: classes
#pragma unroll
        for (int c = 0; c < 32; c++) if (!slow) counts[c] += state >> 27 == c;
    }
#pragma unroll
    for (int c = 0; c < 32; c++) out[c * THREADS + THREAD] = counts[c];
}
TWINS(classes)

// A median of 15 by a bubble sort, whose loops the twin unrolls.
template <bool slow> __device__ void median(const float* in, float* out, int n) {
    float window[15];
#pragma unroll
    for (int k = 0; k < 15; k++) window[k] = in[THREAD + k];  // planted: median
#pragma unroll(slow ? 1 : 8)
    for (int pass = 0; pass < 8; pass++) {
#pragma unroll(slow ? 1 : 14)
        for (int k = 0; k < 14 - pass; k++) {
            float low = fminf(window[k], window[k + 1]), high = fmaxf(window[k], window[k + 1]);  // planted: median
            window[k] = low, window[k + 1] = high;  // planted: median
        }
    }
    out[THREAD] = window[7];
}
TWINS(median)

// One particle in sixteen collides, which takes long. In the twin those lie together.
template <bool slow> __device__ void collisions(const float* in, float* out, int n) {
    float speed = in[THREAD];
    if (in[slow ? THREAD : THREAD / 32] < 0.0625f) {  // planted: collisions
        for (int k = 0; k < n; k++) speed = sqrtf(speed * speed + 0.01f * k) * 0.9f;  // planted: collisions
    }
    out[THREAD] = speed;
}
TWINS(collisions)

// A thread for each vertex of a graph with uneven degrees, or with the vertices sorted by degree.
template <bool slow> __device__ void degrees(const float* in, float* out, int n) {
    int degree = n >> hashed(slow ? THREAD : THREAD / 32) % 8;
    unsigned label = THREAD;
    for (int k = 0; k < degree; k++) label = min(label, hashed(THREAD + k) >> 8);  // planted: degrees
    out[THREAD] = label;
}
TWINS(degrees)

// The sums of eight clusters: straight to global memory, or in each thread's registers first.
template <bool slow> __device__ void clusters(const float* in, float* out, int n) {
    float sums[8] = {};
    for (int k = THREAD; k < n; k += THREADS) {
        int cluster = in[k] * 7.99f;
        if (slow) atomicAdd(out + cluster, in[n + k]);  // planted: clusters
#pragma unroll
        for (int c = 0; c < 8; c++) sums[c] += !slow && cluster == c ? in[n + k] : 0;
    }
#pragma unroll
    for (int c = 0; !slow && c < 8; c++) {
        for (int step = 16; step; step /= 2) sums[c] += __shfl_xor_sync(~0u, sums[c], step);
        if (threadIdx.x % 32 == 0) out[THREAD / 32 * 8 + c] = sums[c];
    }
}
TWINS(clusters)

// A block's energy, added to one float in shared memory for each value, or once for each warp.
template <bool slow> __device__ void energy(const float* in, float* out, int n) {
    __shared__ float total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    float own = 0;
    for (int k = 0; k < n; k++) {
        float value = in[k * THREADS + THREAD];
        if (slow) atomicAdd(&total, value * value);  // planted: energy
        own += value * value;
    }
    for (int step = 16; step; step /= 2) own += __shfl_xor_sync(~0u, own, step);
    if (!slow && threadIdx.x % 32 == 0) atomicAdd(&total, own);
    __syncthreads();
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}
TWINS(energy)

template <class Real> __device__ void haversine(const float* in, float* out, int n) {
    Real north = in[THREAD], east = in[n + THREAD], up = sin((north - Real(0.9)) / 2), across = sin(east / 2);  // planted: haversine
    out[THREAD] = 12742 * asin(sqrt(up * up + cos(north) * Real(0.62) * across * across));  // planted: haversine
}
KERNEL(haversine_slow) { haversine<double>(in, out, n); }
KERNEL(haversine_mended) { haversine<float>(in, out, n); }

// Each step of a smoothing waits for the block, although a warp reads only what it wrote itself.
template <bool slow> __device__ void smoothing(const float* in, float* out, int n) {
    __shared__ float cells[1024];
    float x = in[THREAD];
    for (int round = 0; round < n; round++) {
        // In each round, a few warps have extra work.
        if (hashed(round * 32 + threadIdx.x / 32) % 16 == 0)
            for (int k = 0; k < 64; k++) x = __cosf(x);
        cells[threadIdx.x] = x;
        if (slow) __syncthreads();  // planted: smoothing
        else __syncwarp();
        x = 0.5f * (x + cells[threadIdx.x ^ 1 + round % 31]);
        if (slow) __syncthreads();  // planted: smoothing
        else __syncwarp();
    }
    out[THREAD] = x;
}
TWINS(smoothing)

// One block for each SM, whose work grows with the square of its number, or is the same for all.
template <bool slow> __device__ void triangle(const float* in, float* out, int n) {
    float x = in[THREAD];
    int steps = slow ? n * blockIdx.x * blockIdx.x / gridDim.x / gridDim.x : n / 3;
    for (int k = 0; k < steps; k++) x = __expf(-x) + x * 0.1f;
    out[THREAD] = x;
}
TWINS(triangle)

KERNEL(adam) {
    float gradient = in[THREAD], *weight = out + THREAD, *first = weight + n, *second = first + n;
    *first = 0.9f * *first + 0.1f * gradient;
    *second = 0.99f * *second + 0.01f * gradient * gradient;
    *weight -= 1e-9f * *first * rsqrtf(fabsf(*second) + 1e-8f);
}

KERNEL(mixing) {
    unsigned state = THREAD;
    for (int k = 0; k < n; k++) state = hashed(state + k);
    out[THREAD] = state % 1000 * 1e-3f;
}

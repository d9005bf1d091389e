// Kernels with one planted fault each. NAME_slow has it and NAME_mended does not.
// A comment "planted: NAME" marks the lines that a profiler may blame.

#include <cuda_fp16.h>
#include <mma.h>

#define TWINS(name) \
    extern "C" __global__ void name##_slow(const float* in, float* out, int n) { name<true>(in, out, n); } \
    extern "C" __global__ void name##_mended(const float* in, float* out, int n) { name<false>(in, out, n); }
#define KERNEL(name) template <bool slow> __device__ __forceinline__ void name(const float* in, float* out, int n)
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS (gridDim.x * blockDim.x)

__device__ __forceinline__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

template <int padding> __device__ __forceinline__ void tiled_transpose(const float* in, float* out, int n) {
    __shared__ float tile[32][32 + padding];
    int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * n + x];
    __syncthreads();
    x = blockIdx.y * 32 + threadIdx.x, y = blockIdx.x * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8) {
        float value = tile[threadIdx.x][threadIdx.y + j];  // planted: tile
        out[(y + j) * n + x] = value;
    }
}

// Uncoalesced access

KERNEL(transpose) {
    if (!slow) return tiled_transpose<1>(in, out, n);
    int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8) {
        float value = in[x * n + y + j];  // planted: transpose
        out[(y + j) * n + x] = value;
    }
}
TWINS(transpose)

KERNEL(field) {
    for (int i = THREAD; i < n; i += THREADS) {
        float mass = in[slow ? 8 * i : i];  // planted: field
        out[i] = 9.81f * mass;
    }
}
TWINS(field)

KERNEL(row_sum) {
    float sum = 0;
    if (slow) {
        for (int k = 0; k < n; k++) {
            float value = in[THREAD * n + k];  // planted: row_sum
            sum += value;
        }
        out[THREAD] = sum;
    } else {
        for (int k = threadIdx.x % 32; k < n; k += 32) sum += in[THREAD / 32 * n + k];
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) out[THREAD / 32] = sum;
    }
}
TWINS(row_sum)

KERNEL(scatter) {
    if (!slow) return tiled_transpose<1>(in, out, n);
    int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8) {
        float value = in[(y + j) * n + x];
        out[x * n + y + j] = value;  // planted: scatter
    }
}
TWINS(scatter)

// Bank conflicts

KERNEL(tile) { tiled_transpose<slow ? 0 : 1>(in, out, n); }
TWINS(tile)

KERNEL(window) {
    __shared__ float rows[256 * 17];
    const int pitch = slow ? 16 : 17;
    for (int i = threadIdx.x; i < 256 * 17; i += 256) rows[i] = in[blockIdx.x * 256 + i];
    __syncthreads();
    float sum = 0;
    for (int k = 0; k < n; k++) {
        float value = rows[threadIdx.x * pitch + (k * 7 & 15)];  // planted: window
        sum = sum * 0.5f + value;
    }
    out[THREAD] = sum;
}
TWINS(window)

KERNEL(distances) {
    __shared__ float a[32][32], b[32][slow ? 32 : 33];
    int x = threadIdx.x, y = threadIdx.y;
    float worst = 0;
    for (int base = 0; base < n; base += 32) {
        a[y][x] = in[(blockIdx.y * 32 + y) * n + base + x];
        b[y][x] = in[(blockIdx.x * 32 + y) * n + base + x];
        __syncthreads();
        for (int k = 0; k < 32; k++) worst = fmaxf(worst, fabsf(a[y][k] - b[x][k]));  // planted: distances
        __syncthreads();
    }
    out[(blockIdx.y * 32 + y) * n + blockIdx.x * 32 + x] = worst;
}
TWINS(distances)

// Spills

template <int size> __device__ __forceinline__ void oscillate(const float* in, float* out, int n) {
    float state[size];
#pragma unroll
    for (int j = 0; j < size; j++) state[j] = in[THREAD + j * THREADS];
    for (int k = 0; k < n; k++) {
#pragma unroll
        for (int j = 0; j < size; j++) state[j] = state[j] * 0.99f + state[(j + 1) % size];  // planted: state
    }
#pragma unroll
    for (int j = 0; j < size; j++) out[THREAD + j * THREADS] = state[j];
}
extern "C" __global__ void __launch_bounds__(256, 8) state_slow(const float* in, float* out, int n) {
    oscillate<48>(in, out, n);
}
extern "C" __global__ void state_mended(const float* in, float* out, int n) { oscillate<48>(in, out, n); }

KERNEL(ring) {
    float history[32];
#pragma unroll
    for (int j = 0; j < 32; j++) history[j] = in[THREAD + j];
    for (int k = 0; k < n; k += 32) {
#pragma unroll(slow ? 1 : 32)
        for (int j = 0; j < 32; j++) history[j] = 0.5f * history[(j + 9) % 32] + history[j];  // planted: ring
    }
    out[THREAD] = history[0] + history[17];
}
TWINS(ring)

// Divergence

KERNEL(branches) {
    float x = in[THREAD];
    switch ((slow ? threadIdx.x : threadIdx.x / 32) % 4) {                     // planted: branches
    case 0: for (int k = 0; k < n; k++) x = x * 0.9f + 0.1f; break;            // planted: branches
    case 1: for (int k = 0; k < n; k++) x = x * x - 0.3f; break;               // planted: branches
    case 2: for (int k = 0; k < n; k++) x = 0.7f - x * fabsf(x); break;        // planted: branches
    default: for (int k = 0; k < n; k++) x = __saturatef(x * 1.1f - 0.02f);    // planted: branches
    }
    out[THREAD] = x;
}
TWINS(branches)

KERNEL(trips) {
    float x = in[THREAD], y = 0;
    int trips = (slow ? threadIdx.x : blockIdx.x) % 8 == 0 ? n : n / 32;
    for (int k = 0; k < trips; k++) {     // planted: trips
        float next = x * x - y * y - 0.4f;  // planted: trips
        y = 2 * x * y + 0.1f;               // planted: trips
        x = next;
    }
    out[THREAD] = x + y;
}
TWINS(trips)

// Atomics

KERNEL(total) {
    float sum = 0;
    for (int i = THREAD; i < n; i += THREADS) {
        float value = in[i];
        if (slow) atomicAdd(out, value);  // planted: total
        sum += value;
    }
    if (!slow && (sum = warp_sum(sum), threadIdx.x % 32 == 0)) atomicAdd(out + blockIdx.x * 8, sum);
}
TWINS(total)

KERNEL(histogram) {
    __shared__ int local[256];
    int* bins = reinterpret_cast<int*>(out);
    if (!slow) local[threadIdx.x] = 0, __syncthreads();
    for (int i = THREAD; i < n; i += THREADS) {
        int bin = static_cast<int>(in[i] * 255);
        if (slow) atomicAdd(&bins[bin], 1);  // planted: histogram
        else atomicAdd(&local[bin], 1);
    }
    if (!slow) __syncthreads(), bins[THREAD] = local[threadIdx.x];
}
TWINS(histogram)

KERNEL(block_total) {
    __shared__ float total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    float value = in[THREAD];
    if (!slow) value = warp_sum(value);
    if (slow || threadIdx.x % 32 == 0) atomicAdd(&total, value);  // planted: block_total
    __syncthreads();
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}
TWINS(block_total)

// Double precision

KERNEL(literal) {
    float x = in[THREAD];
    for (int k = 0; k < n; k++) {
        if (slow) x = 3.7 * x * (1.0 - x);  // planted: literal
        else x = 3.7f * x * (1.0f - x);
    }
    out[THREAD] = x;
}
TWINS(literal)

KERNEL(power) {
    float x = in[THREAD];
    for (int k = 0; k < n; k++) {
        if (slow) x = exp(-0.5 * x) + log(1.5 + x);  // planted: power
        else x = expf(-0.5f * x) + logf(1.5f + x);
    }
    out[THREAD] = x;
}
TWINS(power)

// No tensor cores

KERNEL(product) {
    const half* a = reinterpret_cast<const half*>(in);
    const half* b = a + n * n;
    if (slow) {
        __shared__ float left[16][64], right[16][64];
        float sums[4][4] = {};
        int x = threadIdx.x % 16, y = threadIdx.x / 16;
        for (int base = 0; base < n; base += 16) {
            for (int i = threadIdx.x; i < 1024; i += 256) {
                left[i / 64][i % 64] = a[(base + i / 64) * n + blockIdx.y * 64 + i % 64];
                right[i / 64][i % 64] = b[(base + i / 64) * n + blockIdx.x * 64 + i % 64];
            }
            __syncthreads();
            for (int k = 0; k < 16; k++)
                for (int i = 0; i < 16; i++)
                    sums[i / 4][i % 4] += left[k][y * 4 + i / 4] * right[k][x * 4 + i % 4];  // planted: product
            __syncthreads();
        }
        for (int i = 0; i < 4; i++) {
            float4 row = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
            *reinterpret_cast<float4*>(&out[(blockIdx.y * 64 + y * 4 + i) * n + blockIdx.x * 64 + x * 4]) = row;
        }
    } else {
        using namespace nvcuda::wmma;
        __shared__ __align__(32) half left[32][72], right[32][72];
        fragment<matrix_a, 16, 16, 16, half, col_major> ours;
        fragment<matrix_b, 16, 16, 16, half, row_major> theirs;
        fragment<accumulator, 16, 16, 16, float> sums[2];
        int y = threadIdx.x / 64 * 16, x = threadIdx.x / 32 % 2 * 32, row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
        for (auto& sum : sums) fill_fragment(sum, 0);
        for (int base = 0; base < n; base += 32) {
            *(uint4*)&left[row][column] = *(const uint4*)&a[(base + row) * n + blockIdx.y * 64 + column];
            *(uint4*)&right[row][column] = *(const uint4*)&b[(base + row) * n + blockIdx.x * 64 + column];
            __syncthreads();
            for (int k = 0; k < 32; k += 16) {
                load_matrix_sync(ours, &left[k][y], 72);
                for (int j = 0; j < 2; j++) {
                    load_matrix_sync(theirs, &right[k][x + 16 * j], 72);
                    mma_sync(sums[j], ours, theirs, sums[j]);
                }
            }
            __syncthreads();
        }
        for (int j = 0; j < 2; j++)
            store_matrix_sync(&out[(blockIdx.y * 64 + y) * n + blockIdx.x * 64 + x + 16 * j], sums[j], n, mem_row_major);
    }
}
TWINS(product)

// Occupancy and tails. Their faults are in how they are launched, so they have no line.

extern "C" __global__ void scale(const float* in, float* out, int n) {
    for (int i = THREAD; i < n; i += THREADS) out[i] = 2 * in[i];
}

KERNEL(rare_path) {
    if (slow && n < 0) return oscillate<160>(in, out, -n);
    for (int i = THREAD; i < n; i += THREADS) out[i] = in[i] + 1;
}
TWINS(rare_path)

extern "C" __global__ void iterate(const float* in, float* out, int n) {
    float x = in[THREAD], y = x + 1;
    for (int k = 0; k < n; k++) x = x * y + 0.1f, y = y * 0.5f + x;
    out[THREAD] = x + y;
}

KERNEL(ragged) {
    float x = in[THREAD], y = x + 1;
    int steps = slow ? (blockIdx.x % 61 == 60 ? 62 * n : n) : 2 * n;
    for (int k = 0; k < steps; k++) x = x * y + 0.1f, y = y * 0.5f + x;
    out[THREAD] = x + y;
}
TWINS(ragged)

// Barriers

KERNEL(leader) {
    __shared__ float values[512], sum;
    float x = in[THREAD];
    for (int k = 0; k < n; k++) {
        if (slow) {
            values[threadIdx.x] = x;
            __syncthreads();
            if (threadIdx.x == 0) {
                float total = 0;
                for (int j = 0; j < 512; j++) total += values[j];
                sum = total;
            }
            __syncthreads();  // planted: leader
            x -= sum / 512;
        } else {
            float part = warp_sum(x);
            if (threadIdx.x % 32 == 0) values[k % 2 * 16 + threadIdx.x / 32] = part;
            __syncthreads();
            x -= warp_sum(values[k % 2 * 16 + threadIdx.x % 16]) / 1024;
        }
    }
    out[THREAD] = x;
}
TWINS(leader)

KERNEL(turns) {
    float x = in[THREAD];
    for (int turn = 0; turn < 16; turn++) {
        if (threadIdx.x / 32 % 16 == turn)
            for (int k = 0; k < n; k++) x = __sinf(x) + 0.5f;
        if (slow) __syncthreads();  // planted: turns
    }
    out[THREAD] = x;
}
TWINS(turns)

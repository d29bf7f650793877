// The small steps of a layer, each in one pass. A forward rounds to bf16 where the plain form does.
#include "layers.h"

#define EACH(c, width) for (i64 c = 0, left = (width); left > 0; c += 16, left -= 16)

int rms_norm(i64 threads, const bf16 *x, const bf16 *weight, bf16 *out, float *factors, i64 rows, i64 width,
             double eps) {
    PARALLEL_FOR
    for (i64 row = 0; row < rows; row++) {
        const bf16 *in = x + row * width;
        vec sum = all(0);
        EACH(c, width) sum = fma16(load(in + c, left), load(in + c, left), sum);
        float factor = factors[row] = 1 / sqrtf(total(sum) / width + (float)eps);
        EACH(c, width)
            store(out + row * width + c, left, rounded(load(in + c, left) * factor) * load(weight + c, left));
    }
    return DONE;
}

// `d_weights`, unless it is null, starts as zeros, and gets one sum for each `block` rows.
int rms_norm_backward(i64 threads, const bf16 *x, const bf16 *weight, const float *factors, const bf16 *d_out,
                      bf16 *d_x, float *d_weights, i64 rows, i64 width, i64 block) {
    PARALLEL_FOR
    for (i64 first = 0; first < rows; first += block)
        for (i64 row = first; row < MIN(rows, first + block); row++) {
            const bf16 *in = x + row * width, *d = d_out + row * width;
            float factor = factors[row];
            vec sum = all(0);
            EACH(c, width) {
                vec both = load(in + c, left) * factor * load(d + c, left);
                sum = fma16(both, load(weight + c, left), sum);
                if (d_weights) {
                    float *sums = d_weights + first / block * width + c;
                    store_wide(sums, left, load_wide(sums, left) + both);
                }
            }
            float along = total(sum) / width * factor;
            EACH(c, width) {
                vec d_normal = load(d + c, left) * load(weight + c, left);
                store(d_x + row * width + c, left, fma16(load(in + c, left), all(-along), d_normal) * factor);
            }
        }
    return DONE;
}

INLINE vec sigmoid(vec x) { return all(1) / (power_of_two(x * -LOG2_E) + 1); }

// The rows of a gate and an up, and of their gradients, are `stride` apart. `d_up` may be `d_out`.
int swiglu(i64 threads, const bf16 *gate, const bf16 *up, i64 stride, bf16 *out, i64 rows, i64 width) {
    PARALLEL_FOR
    for (i64 row = 0; row < rows; row++)
        EACH(c, width) {
            vec g = load(gate + row * stride + c, left);
            store(out + row * width + c, left, rounded(g * sigmoid(g)) * load(up + row * stride + c, left));
        }
    return DONE;
}

int swiglu_backward(i64 threads, const bf16 *gate, const bf16 *up, i64 stride, const bf16 *d_out, bf16 *d_gate,
                    bf16 *d_up, i64 rows, i64 width) {
    PARALLEL_FOR
    for (i64 row = 0; row < rows; row++)
        EACH(c, width) {
            i64 i = row * stride + c;
            vec g = load(gate + i, left), s = sigmoid(g), d = load(d_out + row * width + c, left);
            store(d_gate + i, left, d * load(up + i, left) * s * fma16(g, 1 - s, all(1)));
            store(d_up + i, left, d * (g * s));
        }
    return DONE;
}

// Of [positions, heads, 2 x half], with angles of [positions, 2 x half]. Backward is the transposed rotation.
int rotate(i64 threads, const bf16 *x, const bf16 *cos, const bf16 *sin, bf16 *out, i64 positions, i64 heads, i64 half,
           i64 backward) {
    PARALLEL_FOR
    for (i64 position = 0; position < positions; position++)
        EACH(c, half) {
            i64 angle = position * 2 * half + c;
            vec cos_a = load(cos + angle, left), cos_b = load(cos + angle + half, left);
            vec sin_a = -load(sin + angle, left), sin_b = load(sin + angle + half, left);
            vec to_a = backward ? sin_b : sin_a, to_b = backward ? sin_a : sin_b;
            for (i64 head = 0; head < heads; head++) {
                i64 i = (position * heads + head) * 2 * half + c;
                vec a = load(x + i, left), b = load(x + i + half, left);
                store(out + i, left, rounded(a * cos_a) + rounded(b * to_a));
                store(out + i + half, left, rounded(b * cos_b) + rounded(a * to_b));
            }
        }
    return DONE;
}

// Each row's loss. With `factors`, the logits are overwritten by the gradient of sum(factor x loss).
int cross_entropy(i64 threads, bf16 *logits, const i64 *labels, const float *factors, float *losses, i64 rows,
                  i64 width) {
    float *buffers = allocate(threads * CEIL(width, 16) * sizeof(float));
    if (!buffers) return NO_MEMORY;
    PARALLEL_FOR
    for (i64 row = 0; row < rows; row++) {
        bf16 *x = logits + row * width;
        float *powers = buffers + (threads > 1 ? omp_get_thread_num() : 0) * CEIL(width, 16);
        vec top = all(-INFINITY), part = all(0);
        EACH(c, width) top = _mm512_mask_max_ps(top, first16(left), top, load(x + c, left));
        float largest = _mm512_reduce_max_ps(top);
        double sum = 0;
        EACH(c, width) {
            _mm_prefetch(x + width + c, _MM_HINT_T1);
            vec power = _mm512_maskz_mov_ps(first16(left), power_of_two((load(x + c, left) - largest) * LOG2_E));
            _mm512_store_ps(powers + c, power);
            part += power;
            if (c % 1024 == 0 || left <= 16) sum += total(part), part = all(0);  // a long fp32 sum would drift
        }
        double loss = log(sum) - (_mm512_cvtss_f32(load(x + labels[row], 1)) - largest);
        losses[row] = loss;
        if (factors) {
            float factor = factors[row] / sum;
            EACH(c, width) store(x + c, left, _mm512_load_ps(powers + c) * factor);
            store(x + labels[row], 1, all(expm1(-loss) * factors[row]));
        }
    }
    free(buffers);
    return DONE;
}

// Each token's rows, times their weights, added in the order of its choices.
int combine(i64 threads, const bf16 *rows, const float *weights, bf16 *out, i64 tokens, i64 choices, i64 width) {
    PARALLEL_FOR
    for (i64 token = 0; token < tokens; token++)
        EACH(c, width) {
            vec sum = all(0);
            for (i64 i = token * choices; i < (token + 1) * choices; i++)
                sum = fma16(load(rows + i * width + c, left), all(weights[i]), sum);
            store(out + token * width + c, left, sum);
        }
    return DONE;
}

int combine_backward(i64 threads, const bf16 *rows, const float *weights, const bf16 *d_out, bf16 *d_rows,
                     float *d_weights, i64 tokens, i64 choices, i64 width) {
    PARALLEL_FOR
    for (i64 i = 0; i < tokens * choices; i++) {
        const bf16 *d = d_out + i / choices * width;
        vec sum = all(0);
        EACH(c, width) {
            sum = fma16(load(rows + i * width + c, left), load(d + c, left), sum);
            store(d_rows + i * width + c, left, load(d + c, left) * weights[i]);
        }
        d_weights[i] = total(sum);
    }
    return DONE;
}

//! One head's pass over one chunk, in the terms of the formulas in `delta_rule/mod.rs`.

use multiversion::multiversion;

use super::matrix::Matrix;
use crate::ops::cpu::{add_scaled, sum_pairs};

/// A smaller decay counts as 0. It would add nothing in fp32, and its products could be subnormal, which is slow.
const MIN_DECAY: f32 = 1e-12;

/// A chunk's inputs, or their gradients. The queries and keys have been scaled.
pub struct Tokens {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    pub log_decay: Vec<f32>,
    pub beta: Vec<f32>,
}

/// What a chunk computes on its way to the next state.
pub struct Chunk {
    pub tokens: Tokens,
    /// The state before the chunk.
    s: Matrix,
    e: Vec<f32>,
    d: Matrix,
    kk: Matrix,
    t: Matrix,
    /// `E` in the formulas.
    errors: Matrix,
    u: Matrix,
    decayed_keys: Matrix,
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < MIN_DECAY { 0.0 } else { decay }
}

/// Takes `state` through the chunk.
#[multiversion(targets = "simd")]
pub fn advance(tokens: Tokens, state: &mut Matrix) -> Chunk {
    let Tokens { k, v, log_decay, beta, .. } = &tokens;
    let count = k.rows;
    let kk = Matrix::product(k, k.transposed());
    let mut e = Vec::with_capacity(count);
    let mut d = Matrix::zeros(count, count);
    let mut t = Matrix::zeros(count, count);
    for i in 0..count {
        let decay = log_decay[i].exp();
        e.push(flushed(decay * e.last().unwrap_or(&1.0)));
        if i > 0 {
            let (above, row) = d.values.split_at_mut(i * count);
            for (own, above) in row.iter_mut().zip(&above[(i - 1) * count..]) {
                *own = flushed(decay * above);
            }
        }
        d[i][i] = 1.0;
        // The decays of a path from one token to another multiply to the same, so they are applied after inverting.
        let (above, row) = t.values.split_at_mut(i * count);
        for (earlier, product) in above.chunks(count).zip(&kk[i]) {
            add_scaled(row, earlier, -beta[i] * product);
        }
        t[i][i] = 1.0;
    }
    t.multiply_elements(&d);

    let mut errors = v.clone();
    errors.add_product(&k.with_scaled_rows(e.iter().map(|e| -e)), &*state);
    let u = Matrix::product(&t, &errors.with_scaled_rows(beta.iter().copied()));
    let decayed_keys = k.with_scaled_rows(d[count - 1].iter().copied());
    let mut next = state.with_scaled_rows(std::iter::repeat(e[count - 1]));
    next.add_product(decayed_keys.transposed(), &u);
    Chunk { tokens, s: std::mem::replace(state, next), e, d, kk, t, errors, u, decayed_keys }
}

#[inline(always)]
fn scores(chunk: &Chunk) -> Matrix {
    let mut a = Matrix::product(&chunk.tokens.q, chunk.tokens.k.transposed());
    a.multiply_elements(&chunk.d);
    a
}

#[multiversion(targets = "simd")]
pub fn output(chunk: &Chunk) -> Matrix {
    let mut o = Matrix::product(&chunk.tokens.q.with_scaled_rows(chunk.e.iter().copied()), &chunk.s);
    o.add_product(&scores(chunk), &chunk.u);
    o
}

/// Takes `grad_state` back through the chunk, and returns the gradients of its tokens.
#[multiversion(targets = "simd")]
pub fn backward(chunk: &Chunk, grad_o: &Matrix, grad_state: &mut Matrix) -> Tokens {
    let Chunk { tokens: Tokens { q, k, beta, .. }, s, e, d, kk, t, errors, u, decayed_keys } = chunk;
    let count = k.rows;
    let last = count - 1;
    let a = scores(chunk);
    let mut grad_u = Matrix::product(a.transposed(), grad_o);
    grad_u.add_product(decayed_keys, &*grad_state);
    let grad_r = Matrix::product(t.transposed(), &grad_u);
    let grad_v = grad_r.with_scaled_rows(beta.iter().copied());
    let grad_qs = grad_o.with_scaled_rows(e.iter().copied());
    let grad_ks = grad_v.with_scaled_rows(e.iter().map(|e| -e));

    // The three terms that pass through a state.
    let mut grad_q = Matrix::product(&grad_qs, s.transposed());
    let mut grad_k = Matrix::product(&grad_ks, s.transposed());
    let mut grad_k_written = Matrix::product(u, grad_state.transposed());
    grad_k_written.scale_rows(d[last].iter().copied());

    let mut grad_qk = Matrix::product(grad_o, u.transposed());
    let minus_grad_l = Matrix::product(&grad_r, u.transposed());
    // This is `dKK + dKK^T`.
    let mut grad_kk = Matrix::zeros(count, count);
    let mut grad_beta = vec![0.0; count];
    // The gradient of each `log(e[i])` at first. A decay from token j to token i is `e[i] / e[j]`.
    let mut grad_log_decay = vec![0.0; count];
    for i in 0..count {
        grad_beta[i] = dot(&grad_r[i], &errors[i]);
        grad_log_decay[i] += dot(&grad_q[i], &q[i]) + dot(&grad_k[i], &k[i]);
        for j in 0..i {
            let grad_l = -minus_grad_l[i][j] * d[i][j];
            grad_beta[i] += grad_l * kk[i][j];
            grad_kk[i][j] = grad_l * beta[i];
            grad_kk[j][i] = grad_l * beta[i];
            let of_d = grad_qk[i][j] * a[i][j] + grad_kk[i][j] * kk[i][j];
            grad_log_decay[i] += of_d;
            grad_log_decay[j] -= of_d;
        }
        if i < last {
            let of_f = dot(&grad_k_written[i], &k[i]);
            grad_log_decay[last] += of_f;
            grad_log_decay[i] -= of_f;
        }
    }
    grad_log_decay[last] += e[last] * dot(&grad_state.values, &s.values);
    for i in (0..last).rev() {
        grad_log_decay[i] += grad_log_decay[i + 1];
    }

    grad_qk.multiply_elements(d);
    grad_q.add_product(&grad_qk, k);
    add_scaled(&mut grad_k.values, &grad_k_written.values, 1.0);
    grad_k.add_product(grad_qk.transposed(), q);
    grad_k.add_product(&grad_kk, k);

    grad_state.scale_rows(std::iter::repeat(e[last]));
    grad_state.add_product(q.transposed(), &grad_qs);
    grad_state.add_product(k.transposed(), &grad_ks);
    Tokens { q: grad_q, k: grad_k, v: grad_v, log_decay: grad_log_decay, beta: grad_beta }
}

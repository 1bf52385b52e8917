//! Small fp32 matrices that one thread works on, and their products.

use std::ops::{Index, IndexMut};

use multiversion::multiversion;

use crate::ops::cpu::add_scaled;
#[cfg(target_arch = "x86_64")]
use {
    crate::ops::matmul::packed::{Lines, Output, Scratch, Simd},
    std::cell::RefCell,
};

#[cfg(target_arch = "x86_64")]
thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// It is stored row by row, and indexing gives a row.
#[derive(Clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub rows: usize,
    pub columns: usize,
}

/// A matrix or its transpose, as an operand of a product.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns], rows, columns }
    }

    pub fn from_rows<'a>(rows: impl Iterator<Item = &'a [f32]>, columns: usize) -> Self {
        let mut values = Vec::with_capacity(rows.size_hint().0 * columns);
        rows.for_each(|row| values.extend_from_slice(row));
        Self { rows: values.len() / columns, columns, values }
    }

    pub fn product<'a>(a: impl Into<View<'a>>, b: impl Into<View<'a>>) -> Self {
        let a = a.into();
        let b = b.into();
        let mut product = Self::zeros(a.rows, b.columns);
        product.add_product(a, b);
        product
    }

    pub fn add_product<'a>(&mut self, a: impl Into<View<'a>>, b: impl Into<View<'a>>) {
        let a = a.into();
        let b = b.into();
        assert!(a.columns == b.rows && self.rows == a.rows && self.columns == b.columns);
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = Simd::widest() {
            let Self { rows, columns, .. } = *self;
            let out = Output { data: self.values.as_mut_ptr(), row_stride: columns, rows, columns };
            // SAFETY: each view describes its own slice, and the shapes agree.
            return SCRATCH.with_borrow_mut(|scratch| unsafe {
                scratch.pack(simd, b.lines().transposed()).multiply(&out, &a.lines(), true);
            });
        }
        add_product_by_rows(self, a, b);
    }

    pub fn transposed(&self) -> View<'_> {
        View {
            values: &self.values,
            rows: self.columns,
            columns: self.rows,
            row_stride: 1,
            column_stride: self.columns,
        }
    }

    /// Multiplies each row by its own factor.
    #[inline(always)]
    pub fn scale_rows(&mut self, factors: impl IntoIterator<Item = f32>) {
        for (row, factor) in self.values.chunks_mut(self.columns).zip(factors) {
            for value in row {
                *value *= factor;
            }
        }
    }

    #[inline(always)]
    pub fn with_scaled_rows(&self, factors: impl IntoIterator<Item = f32>) -> Self {
        let mut scaled = self.clone();
        scaled.scale_rows(factors);
        scaled
    }

    #[inline(always)]
    pub fn multiply_elements(&mut self, other: &Self) {
        for (value, factor) in self.values.iter_mut().zip(&other.values) {
            *value *= factor;
        }
    }
}

impl Index<usize> for Matrix {
    type Output = [f32];

    #[inline(always)]
    fn index(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }
}

impl IndexMut<usize> for Matrix {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.columns..][..self.columns]
    }
}

impl<'a> From<&'a Matrix> for View<'a> {
    fn from(&Matrix { ref values, rows, columns }: &'a Matrix) -> Self {
        assert_eq!(values.len(), rows * columns);
        Self { values, rows, columns, row_stride: columns, column_stride: 1 }
    }
}

impl View<'_> {
    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.row_stride + column * self.column_stride]
    }

    #[cfg(target_arch = "x86_64")]
    fn lines(&self) -> Lines {
        Lines {
            data: self.values.as_ptr(),
            count: self.rows,
            depth: self.columns,
            line_stride: self.row_stride,
            depth_stride: self.column_stride,
        }
    }
}

/// The product on processors that the packed matmul does not serve.
#[multiversion(targets = "simd")]
fn add_product_by_rows(out: &mut Matrix, a: View, b: View) {
    for depth in 0..b.rows {
        let b_row = Vec::from_iter((0..b.columns).map(|column| b.at(depth, column)));
        for row in 0..a.rows {
            add_scaled(&mut out[row], &b_row, a.at(row, depth));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_product_agrees_with_the_usual_one_for_any_transposes() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50 {
            let [rows, depth, columns] = [(); 3].map(|()| random.usize(1..70));
            let transposes = [random.bool(), random.bool()];
            let mut operand = |rows: usize, columns: usize, is_transposed: bool| {
                let values = Vec::from_iter((0..rows * columns).map(|_| f32::from(random.i8(-9..9))));
                if is_transposed {
                    Matrix { values, rows: columns, columns: rows }
                } else {
                    Matrix { values, rows, columns }
                }
            };
            let a = operand(rows, depth, transposes[0]);
            let b = operand(depth, columns, transposes[1]);
            let a = if transposes[0] { a.transposed() } else { View::from(&a) };
            let b = if transposes[1] { b.transposed() } else { View::from(&b) };
            let mut portable = Matrix::zeros(rows, columns);
            add_product_by_rows(&mut portable, a, b);
            assert_eq!(portable.values, Matrix::product(a, b).values);
        }
    }
}

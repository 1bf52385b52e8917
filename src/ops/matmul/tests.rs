use super::*;
use crate::ops::cases::relative_error;

/// Some of the columns of a wider matrix, so that its rows are not adjacent.
fn strided(rows: usize, columns: usize) -> Tensor {
    Tensor::randn([rows as i64, columns as i64 + 3], (Kind::Float, Device::Cpu)).columns(1..1 + columns)
}

fn operand(rows: usize, columns: usize, transposed: bool) -> Tensor {
    if transposed { strided(columns, rows).tr() } else { strided(rows, columns) }
}

fn exact(a: &Tensor, b: &Tensor) -> Tensor {
    a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double))
}

/// Checks random shapes and layouts against fp64. Nothing beside the result may be written, nor its old contents read.
fn check(multiply: impl Fn(&Tensor, &Tensor, &Tensor, &[Addend], bool)) {
    let mut random = fastrand::Rng::with_seed(3);
    for case in 0..150 {
        let mut sizes = [0; 3].map(|_| random.usize(1..40));
        sizes[case % 3] *= random.usize(1..60);
        let [rows, depth, columns] = sizes;
        let accumulate = random.bool();
        let a_transposed = random.bool();
        let b_transposed = random.bool();
        let a = operand(rows, depth, a_transposed);
        let b = operand(depth, columns, b_transposed);
        let addend = |_| {
            let first = random.usize(..=columns);
            let rank = random.usize(1..20);
            let columns = first..random.usize(first..=columns);
            Addend { a: strided(rows, rank), b: operand(rank, columns.len(), random.bool()), columns }
        };
        let addends: Vec<_> = (0..if a_transposed { 0 } else { case % 4 }).map(addend).collect();

        let surrounding = Tensor::full([rows as i64 + 2, columns as i64 + 2], f64::NAN, a.options());
        let out = surrounding.rows(1..1 + rows).columns(1..1 + columns);
        let want = exact(&a, &b);
        if accumulate {
            out.assign(&strided(rows, columns));
            want.accumulate(&out);
        }
        for addend in &addends {
            want.columns(addend.columns.clone()).accumulate(&exact(&addend.a, &addend.b));
        }
        multiply(&out, &a, &b, &addends, accumulate);
        assert!(relative_error(&out, &want) < 2e-5, "case {case}: {sizes:?}");
        assert_eq!(surrounding.isnan().sum(Kind::Int64).int64_value(&[]) as usize, surrounding.numel() - out.numel());
    }
}

#[test]
fn strips_add_up_to_the_whole_product() {
    check(strips::multiply);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn packed_blocks_add_up_to_the_whole_product() {
    for simd in packed::Simd::available() {
        check(|out, a, b, addends, accumulate| packed::multiply(simd, out, a, b, addends, accumulate));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_packed_product_has_the_bits_of_terms_added_in_order() {
    // This makes nodes with and without AVX-512 agree exactly.
    let a = strided(13, 101);
    let b = strided(101, 150);
    let rows = Vec::<Vec<f32>>::try_from(a.contiguous()).unwrap();
    let columns = Vec::<Vec<f32>>::try_from(b.tr().contiguous()).unwrap();
    let dot = |row: &[f32], column: &[f32]| row.iter().zip(column).fold(0.0, |sum, (a, &b)| a.mul_add(b, sum));
    let want = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(columns.iter().map(|column| dot(row, column)))));
    for simd in packed::Simd::available() {
        for a in [a.copy(), a.tr().contiguous().tr()] {
            let out = empty([13, 150], a.options());
            packed::multiply(simd, &out, &a, &b, &[], false);
            assert_eq!(Vec::<Vec<f32>>::try_from(out).unwrap(), want, "{simd:?}");
        }
    }
}

#[test]
fn a_product_over_no_terms_is_zero() {
    let out = Tensor::full([3, 4], f64::NAN, (Kind::Float, Device::Cpu));
    set_product(&Kernels::Cpu, &out, &strided(0, 3).tr(), &strided(0, 4));
    assert_eq!(out.abs().sum(Kind::Float).double_value(&[]), 0.0);
}

#[test]
fn addends_may_go_first_only_where_they_write_every_column() {
    let a = strided(5, 7);
    let b = strided(7, 9);
    let bias = strided(1, 9).get(0);
    let addends = [0..4, 4..9].map(|columns| Addend { a: strided(5, 2), b: strided(2, columns.len()), columns });
    assert!(cover_all_columns(&addends, 9));
    assert!(!cover_all_columns(&addends[..1], 9) && !cover_all_columns(&addends[1..], 9) && !cover_all_columns(&[], 0));
    for bias in [None, Some(&bias)] {
        for addends in [&addends[..], &addends[1..]] {
            let want = product(&Kernels::Reference, &a, &b, bias, addends);
            let got = want.full_like(f64::NAN);
            on_gpu(&got, &a, &b, bias, addends);
            assert!(relative_error(&got, &want) < 1e-6);
        }
    }
}

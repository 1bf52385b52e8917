use super::*;
use crate::ops::cases::relative_error;

/// Some of the columns of a wider matrix, so that its rows are not adjacent.
fn inset(rows: usize, columns: usize) -> Tensor {
    Tensor::randn([rows as i64, columns as i64 + 3], (Kind::Float, Device::Cpu)).columns(1..1 + columns)
}

fn operand(rows: usize, columns: usize, transposed: bool) -> Tensor {
    if transposed { inset(columns, rows).tr() } else { inset(rows, columns) }
}

fn exact(a: &Tensor, b: &Tensor) -> Tensor {
    a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double))
}

/// Random shapes and layouts against fp64. Nothing beside the result may be written, nor its old contents read.
fn check(multiply: impl Fn(&Tensor, &Tensor, &Tensor, &[Addend], bool)) {
    let mut random = fastrand::Rng::with_seed(3);
    for case in 0..150 {
        let mut sizes = [0; 3].map(|_| random.usize(1..40));
        sizes[case % 3] *= random.usize(1..60);
        let ([rows, depth, columns], [adds, a_transposed, b_transposed]) = (sizes, [0; 3].map(|_| random.bool()));
        let (a, b) = (operand(rows, depth, a_transposed), operand(depth, columns, b_transposed));
        let addend = |_| {
            let (first, rank) = (random.usize(..=columns), random.usize(1..20));
            let columns = first..random.usize(first..=columns);
            Addend { a: inset(rows, rank), b: operand(rank, columns.len(), random.bool()), columns }
        };
        let addends: Vec<_> = (0..if a_transposed { 0 } else { case % 4 }).map(addend).collect();

        let frame = Tensor::full([rows as i64 + 2, columns as i64 + 2], f64::NAN, a.options());
        let (total, want) = (frame.rows(1..1 + rows).columns(1..1 + columns), exact(&a, &b));
        if adds {
            total.assign(&inset(rows, columns));
            want.accumulate(&total);
        }
        addends.iter().for_each(|addend| want.columns(addend.columns.clone()).accumulate(&exact(&addend.a, &addend.b)));
        multiply(&total, &a, &b, &addends, adds);
        assert!(relative_error(&total, &want) < 2e-5, "case {case}: {sizes:?}");
        assert_eq!(frame.isnan().sum(Kind::Int64).int64_value(&[]) as usize, frame.numel() - total.numel());
    }
}

#[test]
fn strips_add_up_to_the_whole_product() {
    check(strips::multiply);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn packed_blocks_add_up_to_the_whole_product() {
    for vectors in packed::Vectors::available() {
        check(|total, a, b, addends, adds| packed::multiply(vectors, total, a, b, addends, adds));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_packed_product_has_the_bits_of_terms_added_in_order() {
    // So nodes with and without AVX-512 agree exactly.
    let (a, b) = (inset(13, 101), inset(101, 150));
    let [rows, columns] = [&a, &b.tr()].map(|lines| Vec::<Vec<f32>>::try_from(lines.contiguous()).unwrap());
    let dot = |row: &[f32], column: &[f32]| row.iter().zip(column).fold(0.0, |sum, (a, &b)| a.mul_add(b, sum));
    let want = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(columns.iter().map(|column| dot(row, column)))));
    for (vectors, a) in
        packed::Vectors::available().flat_map(|vectors| [(vectors, a.copy()), (vectors, a.tr().contiguous().tr())])
    {
        let total = empty([13, 150], a.options());
        packed::multiply(vectors, &total, &a, &b, &[], false);
        assert_eq!(Vec::<Vec<f32>>::try_from(total).unwrap(), want, "{vectors:?}");
    }
}

#[test]
fn a_product_over_no_terms_is_zero() {
    let total = Tensor::full([3, 4], f64::NAN, (Kind::Float, Device::Cpu));
    set_product(&Kernels::Cpu, &total, &inset(0, 3).tr(), &inset(0, 4));
    assert_eq!(total.abs().sum(Kind::Float).double_value(&[]), 0.0);
}

#[test]
fn addends_may_go_first_only_where_they_write_every_column() {
    let (a, b, bias) = (inset(5, 7), inset(7, 9), inset(1, 9).get(0));
    let addends = [0..4, 4..9].map(|columns| Addend { a: inset(5, 2), b: inset(2, columns.len()), columns });
    assert!(tile_all_columns(&addends, 9));
    assert!(!tile_all_columns(&addends[..1], 9) && !tile_all_columns(&addends[1..], 9) && !tile_all_columns(&[], 0));
    for bias in [None, Some(&bias)] {
        let want = product(&Kernels::Reference, &a, &b, bias, &addends);
        assert!(relative_error(&after_addends(&a, &b, bias, &addends), &want) < 1e-6);
    }
}

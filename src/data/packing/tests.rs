use super::micro_batch::RowLabels;
use super::*;

fn packer(ranks: usize, token_budget: usize) -> Packer {
    Packer {
        ranks,
        rows_per_example: 1,
        token_budget,
        min_micro_batches: 1,
        share_prefixes: true,
        computes_whole_rows: false,
        max_rows: usize::MAX,
        max_short_row_tokens: usize::MAX,
        cost: Cost::each_token(1),
    }
}

/// A row of `prefix` unlabelled copies of the token `group`, then random tokens of which some are labels.
fn row(random: &mut fastrand::Rng, group: u32, prefix: usize, rest: usize) -> Row {
    let tokens = std::iter::repeat_n(group, prefix).chain((0..rest).map(|_| random.u32(10..1000))).collect();
    let mut mask: Vec<_> = (0..prefix + rest).map(|index| u8::from(index > prefix && random.bool())).collect();
    mask[prefix + random.usize(1..rest)] = 1;
    Row { tokens, mask }
}

fn computed_tokens(packed: &PackedStep) -> usize {
    packed.micro_batches.iter().map(|batch| batch.tokens.len()).sum()
}

/// For each label: the tokens that its prediction attends to, and then the label.
fn predictions(batch: &MicroBatch) -> impl Iterator<Item = Vec<u32>> {
    batch.labelled.iter().zip(&batch.targets).map(|(&index, &target)| {
        let segment = batch.segments.iter().find(|segment| segment.tokens.contains(&index)).unwrap();
        let seen: Vec<_> = segment.path().flatten().filter(|&token| token <= index).collect();
        assert!(seen.iter().map(|&token| batch.positions[token]).eq(0..seen.len()));
        seen.into_iter().map(|token| batch.tokens[token]).chain([target]).collect()
    })
}

#[test]
fn a_prefix_is_shared_only_among_long_rows_or_among_short_ones() {
    let mut random = fastrand::Rng::with_seed(5);
    let rows = [5, 20, 6, 21, 10].map(|rest| row(&mut random, 1, 30, rest));
    let batch = Packer { max_short_row_tokens: 40, ..packer(1, 1000) }.pack(&rows, 0).micro_batches.remove(0);
    let is_long = |token: usize| batch.row_lengths[token] > 40;
    assert_eq!(batch.segments.len(), 2 + rows.len());
    for segment in batch.segments.iter().filter(|segment| segment.depth() > 0) {
        assert_eq!(is_long(segment.prefixes[0].start), is_long(segment.tokens.start));
    }
}

#[test]
fn any_packing_predicts_each_label_once_from_its_own_row() {
    let mut random = fastrand::Rng::with_seed(4);
    for rows_per_example in [1, 2].repeat(400) {
        let mut rows = Vec::new();
        for _ in 0..random.usize(1..25) {
            let group = random.u32(..3);
            for _ in 0..rows_per_example {
                let prefix = 10 * random.usize(..4);
                let rest = random.usize(2..40);
                rows.push(row(&mut random, group, prefix, rest));
            }
        }
        let packer = Packer {
            rows_per_example,
            min_micro_batches: random.usize(1..5),
            share_prefixes: random.bool(),
            computes_whole_rows: random.bool(),
            ..packer(random.usize(1..6), random.usize(1..200))
        };
        let by_rank: Vec<_> = (0..packer.ranks).map(|rank| packer.pack(&rows, rank)).collect();

        let count = by_rank[0].micro_batches.len();
        assert!(count >= packer.min_micro_batches.min(rows.len().div_ceil(rows_per_example * packer.ranks)));
        assert!(by_rank.iter().all(|packed| packed.micro_batches.len() == count));
        for index in 0..count {
            let in_place = || by_rank.iter().map(|packed| &packed.micro_batches[index]);
            let most = in_place().map(|batch| batch.tokens.len()).max().unwrap();
            assert!(in_place().all(|batch| batch.max_tokens_on_any_rank == most));
        }
        let batches = || by_rank.iter().flat_map(|packed| &packed.micro_batches);
        for batch in batches() {
            assert!(batch.tokens.len() <= packer.token_budget || batch.row_labels.len() == rows_per_example);
            for example in batch.row_labels.chunks(rows_per_example) {
                for (side, RowLabels { row, labels }) in example.iter().enumerate() {
                    assert_eq!(*row, example[0].row / rows_per_example * rows_per_example + side);
                    assert_eq!(labels.len(), rows[*row].label_count());
                    assert!(labels.clone().all(|label| batch.rows[batch.labelled[label]] == *row));
                }
            }
        }
        assert!(
            packer.share_prefixes || batches().flat_map(|batch| &batch.segments).all(|segment| segment.depth() == 0)
        );

        let mut got: Vec<_> = batches().flat_map(predictions).collect();
        let labels = |row: &Row| {
            (0..row.mask.len())
                .filter(|&index| row.mask[index] == 1)
                .map(|index| row.tokens[..=index].to_vec())
                .collect::<Vec<_>>()
        };
        let mut want: Vec<_> = rows.iter().flat_map(labels).collect();
        got.sort();
        want.sort();
        assert_eq!(by_rank[0].label_tokens, want.len());
        assert_eq!(got, want);
        if packer.computes_whole_rows && !packer.share_prefixes {
            assert_eq!(by_rank.iter().map(computed_tokens).sum::<usize>(), by_rank[0].tokens);
        }
    }
}

#[test]
fn a_pairs_prompt_is_computed_once_and_a_system_prompt_once_for_all_pairs() {
    let side = |pair: u32, answer: u32| Row {
        tokens: [vec![1; 100], vec![10 + pair; 20], vec![answer; 5]].concat(),
        mask: [vec![0; 120], vec![1; 5]].concat(),
    };
    let rows = Vec::from_iter((0..4).flat_map(|pair| [side(pair, 2), side(pair, 3)]));
    let pairs = Packer { rows_per_example: 2, ..packer(1, 1000) };
    // The prompt's last token predicts each answer's first, so each side has its own copy of that one.
    assert_eq!(computed_tokens(&pairs.pack(&rows, 0)), 100 + 4 * (19 + 2 * 5));
    assert_eq!(computed_tokens(&Packer { token_budget: 10, ..pairs.clone() }.pack(&rows, 0)), 4 * (119 + 2 * 5));
    assert_eq!(computed_tokens(&Packer { share_prefixes: false, ..pairs }.pack(&rows, 0)), 8 * 124);
}

#[test]
fn ranks_get_even_loads() {
    let mut random = fastrand::Rng::with_seed(5);
    let rows: Vec<_> = (0..64).map(|index| row(&mut random, 0, 0, 20 + 7 * index)).collect();
    let loads: Vec<_> = (0..4).map(|rank| computed_tokens(&packer(4, 1000).pack(&rows, rank))).collect();
    assert!(*loads.iter().max().unwrap() as f64 <= 1.01 * *loads.iter().min().unwrap() as f64, "{loads:?}");
}

#[test]
fn the_copies_of_a_long_prefix_are_bounded() {
    let mut random = fastrand::Rng::with_seed(10);
    let rows: Vec<_> = (0..100).map(|_| row(&mut random, 0, 500, 4)).collect();
    let batches = packer(1, 1000).pack(&rows, 0).micro_batches;
    let rows_in = |batch: &MicroBatch| batch.segments.iter().filter(|segment| segment.first_position() == 500).count();
    assert_eq!(batches.len(), 7);
    assert_eq!(batches.iter().map(rows_in).max(), Some(15));
}

#[test]
fn interleaved_prefix_groups_are_brought_together() {
    let mut random = fastrand::Rng::with_seed(6);
    let rows: Vec<_> = (0..24).map(|index| row(&mut random, index % 4, 500, 20)).collect();
    let suffix_tokens: usize = rows.iter().map(|row| packer(1, 1).computed_length(&RowOutline::of(row)) - 500).sum();
    for (ranks, budget) in [(1, 4096), (1, 700), (2, 1400), (4, 700)] {
        let total: usize = (0..ranks).map(|rank| computed_tokens(&packer(ranks, budget).pack(&rows, rank))).sum();
        assert_eq!(total, 4 * 500 + suffix_tokens, "{ranks} ranks, budget {budget}");
    }
}

#[test]
fn each_row_is_read_once_and_by_one_rank() {
    let mut random = fastrand::Rng::with_seed(7);
    let rows: Vec<_> = (0..30).map(|index| row(&mut random, index % 3, 40, 20)).collect();
    let outlines = Vec::from_iter(rows.iter().map(RowOutline::of));
    let mut read = Vec::new();
    for rank in 0..4 {
        let read_row = |index: usize| {
            read.push(index);
            Ok(rows[index].clone())
        };
        packer(4, 100).pack_outlines(&outlines, rank, read_row).unwrap();
    }
    read.sort_unstable();
    assert!(read.into_iter().eq(0..30));
}

#[test]
fn a_rows_cost_counts_the_keys_that_each_query_sees() {
    for window in [None, Some(1), Some(7), Some(50)] {
        for tokens in 0..30 {
            let seen: usize = (1..=tokens).map(|keys| keys.min(window.unwrap_or(usize::MAX))).sum();
            assert_eq!(Cost::each_token_pair(3, window).of_row(tokens, 0), 3 * seen as u128);
        }
    }
}

#[test]
fn a_row_a_hundred_times_as_long_as_the_rest_is_weighed_by_its_attention() {
    // The sizes are those of a 70B model, on rows of up to 4 million tokens.
    let outline = |length: usize| {
        let labels = crate::data::LabelSpan { first: 1, last: length, count: length };
        RowOutline { length: length + 1, labels, shareable: Vec::new() }
    };
    let rows = Vec::from_iter([4_000_000].into_iter().chain([40_000; 300]).map(outline));
    let rows_beside_the_long_one = |window| {
        let cost = Cost::each_token(210_000_000_000) + Cost::each_token_pair(3_900_000, window);
        let packer = Packer { cost, ..packer(2, 1) };
        let by_rank = packer.assign_to_ranks(&packer.outline_examples(&rows));
        by_rank.iter().find(|items| items.iter().any(|item| item.example == 0)).unwrap().len() - 1
    };
    assert_eq!(rows_beside_the_long_one(None), 0);
    // In a window it costs no more for each token than the others, and so about as much as 100 of them.
    assert_eq!(rows_beside_the_long_one(Some(128)), 100);
}

use super::*;

fn write(dir: &Path, rows: &[Row]) -> PathBuf {
    let mut writer = Writer::new(dir).unwrap();
    let path = dir.join("rows.h5");
    for row in rows {
        writer.push(row).unwrap();
    }
    writer.finish(&path, Summary::default()).unwrap();
    path
}

#[test]
fn rows_come_back_in_any_order() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut row = |_| {
        let (tokens, mask) = (0..random.usize(2..3000)).map(|_| (random.u32(..), random.u8(0..2))).unzip();
        Row { tokens, mask }
    };
    let rows: Vec<_> = (0..100).map(&mut row).collect();
    let dir = tempfile::tempdir().unwrap();
    let dataset = Dataset::open(&write(dir.path(), &rows)).unwrap();
    assert!(dataset.len() == 100 && dataset.token_count() > 2 * BLOCK as u64);
    for index in (0..100).map(|index| index * 37 % 100) {
        assert_eq!(dataset.row(index).unwrap(), rows[index]);
        assert_eq!(dataset.outline(index, true).unwrap(), RowOutline::of(&rows[index]));
    }
    assert!(dataset.row(100).is_err());
}

#[test]
fn a_file_without_label_spans_gives_the_same_outlines() {
    let dir = tempfile::tempdir().unwrap();
    let path = write(dir.path(), &[Row { tokens: vec![4, 5, 6, 7, 8, 9, 3], mask: vec![0, 0, 0, 1, 0, 1, 0] }]);
    let expected = RowOutline { length: 7, labels: LabelSpan { first: 3, last: 5, count: 2 }, shareable: vec![4, 5] };
    assert_eq!(Dataset::open(&path).unwrap().outline(0, true).unwrap(), expected);
    file_options().open_rw(&path).unwrap().unlink(LABEL_SPANS).unwrap();
    let dataset = Dataset::open(&path).unwrap();
    assert_eq!(dataset.outline(0, true).unwrap(), expected);
    assert_eq!(dataset.outline(0, false).unwrap(), RowOutline { shareable: Vec::new(), ..expected });
}

#[test]
fn a_file_that_another_process_has_locked_opens() {
    let dir = tempfile::tempdir().unwrap();
    let path = write(dir.path(), &[Row { tokens: vec![1, 2], mask: vec![0, 1] }]);
    let holder = std::fs::File::open(&path).unwrap();
    holder.lock().unwrap();
    assert_eq!(Dataset::open(&path).unwrap().len(), 1);
}

#[test]
fn a_later_format_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let path = write(dir.path(), &[Row { tokens: vec![1, 2], mask: vec![0, 1] }]);
    file_options().open_rw(&path).unwrap().attr(VERSION_ATTRIBUTE).unwrap().write_scalar(&3).unwrap();
    assert!(Dataset::open(&path).err().unwrap().to_string().contains("version 3"));
}

/// Never change this test or its file: users have such files, and checkpoints hold such fingerprints.
#[test]
fn version_1_opens_and_keeps_its_fingerprint() {
    let dataset = Dataset::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/dataset-v1.h5")).unwrap();
    let rows = [
        Row { tokens: vec![1, 70, 2, 71, 3], mask: vec![0, 0, 0, 1, 1] },
        Row { tokens: vec![1, 2, 3], mask: vec![0, 0, 1] },
    ];
    assert_eq!((0..dataset.len()).map(|index| dataset.row(index).unwrap()).collect::<Vec<_>>(), rows);
    let summary = dataset.summary().unwrap();
    assert_eq!(summary.fingerprint, "47c33ada42a9f908e136090fe32503ec");
    assert_eq!(dataset.fingerprint().unwrap(), summary.fingerprint);
    assert_eq!((summary.label_tokens, summary.template.unwrap().stop_tokens), (3, vec![3]));
}

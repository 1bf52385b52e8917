use std::fs;
use std::io::Write;
use std::path::PathBuf;

use tch::Tensor;

use super::*;

const VALID_FILES: [&str; 4] = ["zip.bin", "zip64.bin", "legacy.bin", "protocol4.bin"];

/// `write.py` in the same folder makes these.
fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pytorch").join(name)
}

fn index_bytes(bytes: &[u8]) -> Result<Vec<(String, Entry)>> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    index(file.path())
}

fn elements<'a>(file: &'a [u8], entry: &Entry) -> &'a [u8] {
    &file[entry.offset as usize..][..entry.shape.iter().product::<usize>() * entry.kind.elt_size_in_bytes()]
}

/// The older layout, with `state` in place of the state dict's pickle.
fn legacy_with(state: &[u8]) -> Vec<u8> {
    let magic = &fs::read(fixture("legacy.bin")).unwrap()[..15];
    [magic, b"N.N.", state, b"]."].concat()
}

#[test]
fn each_container_gives_every_tensors_type_shape_and_values() {
    struct Expected {
        name: &'static str,
        kind: Kind,
        shape: &'static [usize],
        /// The values count up from this one.
        first: i32,
    }
    let expected = [
        Expected { name: "embed", kind: Kind::Float, shape: &[4, 3], first: 0 },
        Expected { name: "tied", kind: Kind::Float, shape: &[4, 3], first: 0 },
        Expected { name: "slice", kind: Kind::Float, shape: &[2, 3], first: 5 },
        Expected { name: "column", kind: Kind::Float, shape: &[3, 1], first: 2 },
        Expected { name: "scalar", kind: Kind::Float, shape: &[], first: 7 },
        Expected { name: "empty", kind: Kind::Float, shape: &[0, 3], first: 0 },
        Expected { name: "parameter", kind: Kind::Float, shape: &[2], first: 20 },
        Expected { name: "marked_parameter", kind: Kind::Float, shape: &[2], first: 30 },
        Expected { name: "marked_tensor", kind: Kind::Float, shape: &[2], first: 40 },
        Expected { name: "float64", kind: Kind::Double, shape: &[3], first: 2 },
        Expected { name: "float16", kind: Kind::Half, shape: &[3], first: 2 },
        Expected { name: "bfloat16", kind: Kind::BFloat16, shape: &[3], first: 2 },
        Expected { name: "int64", kind: Kind::Int64, shape: &[3], first: 2 },
        Expected { name: "int32", kind: Kind::Int, shape: &[3], first: 2 },
        Expected { name: "int16", kind: Kind::Int16, shape: &[3], first: 2 },
        Expected { name: "int8", kind: Kind::Int8, shape: &[3], first: 2 },
        Expected { name: "uint8", kind: Kind::Uint8, shape: &[3], first: 2 },
        Expected { name: "bool", kind: Kind::Bool, shape: &[2], first: 0 },
    ];
    for file in VALID_FILES {
        let bytes = fs::read(fixture(file)).unwrap();
        let entries = index(&fixture(file)).unwrap();
        assert_eq!(entries.len(), expected.len());
        let (_, embed) = &entries[0];
        let (_, tied) = &entries[1];
        assert_eq!(embed, tied);
        for ((name, entry), &Expected { name: expected_name, kind, shape, first }) in entries.iter().zip(&expected) {
            assert_eq!((name.as_str(), entry.kind, entry.shape.as_slice()), (expected_name, kind, shape), "{file}");
            let count = shape.iter().product::<usize>();
            let values = Tensor::from_data_size(elements(&bytes, entry), &[count as i64], kind).to_kind(Kind::Double);
            let counting: Vec<f64> = (first..).take(count).map(f64::from).collect();
            assert_eq!(Vec::<f64>::try_from(values).unwrap(), counting, "{file}: {name}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    let read = |name| fs::read(fixture(name)).unwrap();
    let cases = [
        (read("transposed.bin"), "\"weight\" is not contiguous"),
        (read("negated.bin"), "\"weight\" is a negated"),
        (read("nested.bin"), "\"model\" is not a tensor"),
        (read("module.bin"), "torch.nn.modules.linear.Identity"),
        (read("deflated.bin"), "\"zip/data.pkl\" is compressed"),
        (legacy_with(b"cbuiltins\nprint\n)R."), "builtins.print"),
        (legacy_with(b"]."), "not a state dict"),
        (b"<html>Not found</html>".to_vec(), "not a file that torch.save wrote"),
        (Vec::new(), "empty"),
    ];
    for (bytes, words) in cases {
        let error = index_bytes(&bytes).unwrap_err();
        assert!(error.to_string().contains(words), "{error} lacks {words}");
        assert_eq!(error.exit_code(), 2);
    }
}

#[test]
fn sizes_beyond_32_bits_are_read() {
    let count = 5u64 << 30;
    let long = |number: u64| [b"\x8a\x05", &number.to_le_bytes()[..5]].concat();
    let mut bytes = legacy_with(
        &[
            b"}\x8c\x01wctorch._utils\n_rebuild_tensor\n((Nctorch\nHalfStorage\n\x8c\x010N".as_slice(),
            &long(count),
            b"tQ",
            &long(count - 2),
            b"K\x02\x85K\x01\x85tRs.]\x8c\x010a.",
        ]
        .concat(),
    );
    bytes.truncate(bytes.len() - 2);
    bytes.extend(count.to_le_bytes());
    let file = tempfile::NamedTempFile::new().unwrap();
    let end = bytes.len() as u64 + 2 * count;
    fs::write(&file, bytes).unwrap();
    file.as_file().set_len(end).unwrap();
    let (_, entry) = index(file.path()).unwrap().remove(0);
    assert_eq!(entry, Entry { kind: Kind::Half, shape: vec![2], offset: end - 4 });
}

#[test]
fn deep_and_endless_pickles_are_refused() {
    let deep = [b")".as_slice(), &[0x85; 1_000_000], b"."].concat();
    assert!(index_bytes(&legacy_with(&deep)).unwrap_err().to_string().contains("not a state dict"));
    let endless = vec![b'N'; pickle::MAX_PICKLE_BYTES as usize];
    assert!(index_bytes(&legacy_with(&endless)).unwrap_err().to_string().contains("too large"));
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    for file in VALID_FILES {
        let bytes = fs::read(fixture(file)).unwrap();
        for length in (24..bytes.len()).rev().step_by(7) {
            let error = index_bytes(&bytes[..length]).unwrap_err().to_string();
            assert!(error.contains("truncated"), "{file} cut to {length}: {error}");
        }
    }
}

#[test]
fn a_corrupt_file_gives_an_error_or_tensors_inside_it() {
    let mut random = fastrand::Rng::with_seed(1);
    for file in VALID_FILES {
        let clean = fs::read(fixture(file)).unwrap();
        let mut refused = 0;
        for _ in 0..2000 {
            let mut bytes = clean.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len() - 8);
                match random.u8(..5) {
                    0 => bytes[at] ^= 1 << random.u8(..8),
                    1 => bytes[at] = random.u8(..),
                    2 => bytes[at..at + random.usize(1..8)].fill(0xff),
                    3 => bytes.insert(at, random.u8(..)),
                    _ => bytes.copy_within(at..at + 8, random.usize(..clean.len() - 8)),
                }
            }
            match index_bytes(&bytes) {
                Ok(entries) => {
                    for (_, entry) in &entries {
                        // This panics if the tensor reaches beyond the file.
                        elements(&bytes, entry);
                    }
                }
                Err(error) => refused += usize::from(error.exit_code() == 2),
            }
        }
        assert!(refused > 1000, "{file}: only {refused} were refused");
    }
}
